#pragma once

#include "dtrain/data/parts.h"
#include "dtrain/data/task_data.h"

// docs/cpp/data.md describes each format. All throw an InputError that names the file at fault.
namespace dtrain {

/// An IDX file of unsigned bytes, gzipped or not.
at::Tensor read_idx(const fs::path& file);

/// The four files of an MNIST-style folder.
DataSplits load_idx_folder(const fs::path& folder);

/// A read-only tensor over an .npy file, which is mapped and not read. A type or byte order that
/// LibTorch lacks is converted, in memory.
at::Tensor map_npy(const fs::path& file);

DataSplits load_npy_folder(const fs::path& folder);

/// The binary version of CIFAR-10.
DataSplits load_cifar10(const fs::path& folder);

/// `train/<class>/*` and `test/<class>/*`, each picture read only when a batch needs it. `size` is
/// [height, width], one number for both, or empty for that of the first picture.
DataSplits load_image_folder(const fs::path& folder, std::int64_t channels,
                             std::vector<std::int64_t> size);

namespace detail {

// Each of these reads the parts that the files have, and splits nothing.
TaskData read_picture_parts(const DataConfig& config);
TaskData read_npy_parts(const DataConfig& config, bool has_classes);
TaskData read_table_parts(const DataConfig& config, bool has_classes);
TaskData read_token_parts(const DataConfig& config, std::optional<std::int64_t> vocabulary);

// The cases of `read_samples`.
Samples read_pictures(const fs::path& path, const DataDescription& description, Targets targets);
Samples read_array(const fs::path& file, const DataDescription& description);
Samples read_table(const fs::path& file, const DataConfig& config,
                   const DataDescription& description, Targets targets);
Samples read_tokens(const fs::path& file, const DataConfig& config,
                    const DataDescription& description, Targets targets);

struct StoredArray {
  fs::path file;
  at::Tensor values;
  std::string type = "uint8";  ///< In the file.
};

struct LabelledArrays {
  StoredArray inputs;
  StoredArray labels;
};

StoredArray read_npy(const fs::path& file);

/// A row for each image: its label, and then its pixels.
at::Tensor read_cifar_records(const fs::path& file);

/// Checks that the arrays fit together, and puts the channels of images first.
TaskData parts_from_arrays(const LabelledArrays& train,
                           const std::optional<LabelledArrays>& validation,
                           const std::optional<LabelledArrays>& test, bool has_classes);

/// Refuses samples of another shape than the training data's, and warns of another type.
void check_like_training(const fs::path& file, const std::vector<std::int64_t>& shape,
                         const std::string& type, const DataDescription& description,
                         std::vector<std::string>& warnings);

}  // namespace detail
}  // namespace dtrain
