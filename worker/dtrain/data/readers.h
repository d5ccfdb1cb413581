#pragma once

#include "dtrain/data/dataset.h"

// docs/data.md describes each format. All throw an InputError that names the file at fault.
namespace dtrain {

/// An IDX file of unsigned bytes, gzipped or not.
at::Tensor read_idx(const fs::path& file);

/// The four files of an MNIST-style folder.
DataSplits load_idx_folder(const fs::path& folder);

/// A read-only tensor over an .npy file, which is mapped and not read.
at::Tensor map_npy(const fs::path& file);

DataSplits load_npy_folder(const fs::path& folder);

/// The binary version of CIFAR-10.
DataSplits load_cifar10(const fs::path& folder);

/// `train/<class>/*` and `test/<class>/*`, each picture read only when a batch needs it. `size` is
/// [height, width], one number for both, or empty for that of the first picture.
DataSplits load_image_folder(const fs::path& folder, std::int64_t channels,
                             std::vector<std::int64_t> size);

namespace detail {

struct LabelledArrays {
  fs::path input_file;
  at::Tensor inputs;
  fs::path label_file;
  at::Tensor labels;
};

/// Checks that the arrays fit together, and puts the channels of images first.
DataSplits splits_from_arrays(LabelledArrays train, LabelledArrays test);

}  // namespace detail
}  // namespace dtrain
