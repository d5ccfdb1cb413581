#pragma once

#include "dtrain/data/dataset.h"

namespace dtrain {

/// Reads an IDX file of unsigned bytes, gzipped or not, as a uint8 tensor.
/// Throws InputError naming the file.
at::Tensor read_idx(const fs::path& file);

/// Reads the four files of an MNIST-style folder, such as `train-images-idx3-ubyte.gz` and
/// `t10k-labels-idx1-ubyte`. Images are [N, H, W] or [N, H, W, C].
DataSplits load_idx_folder(const fs::path& folder);

}  // namespace dtrain
