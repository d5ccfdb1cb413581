#pragma once

#include "dtrain/files.h"
#include "dtrain/tensors.h"

namespace dtrain::runtime {
class CheckpointReader;
struct TensorType;
}  // namespace dtrain::runtime

namespace dtrain::detail {

/// State that is being restored, under keys such as `model/fc1.weight`. Nothing is read until it is
/// asked for. A key that is not there throws std::out_of_range.
class SavedState {
 public:
  /// `reader` must outlive it. Its methods throw runtime::DamagedCheckpoint, or an InputError that
  /// calls the checkpoint `name`.
  SavedState(runtime::CheckpointReader& reader, std::string name)
      : reader_(reader), name_(std::move(name)) {}

  /// Of the tensors under `folder/`, without that prefix.
  TensorShapes shapes_in(const std::string& folder) const;

  /// A whole tensor, on the CPU.
  at::Tensor get(const std::string& key);

  /// Fills a tensor, or this rank's part of one.
  void read(const std::string& key, const TensorPart& into);

  /// All whole tensors under `folder/`.
  TensorMap get_all(const std::string& folder);

 private:
  runtime::TensorType type_of(const std::string& key) const;

  runtime::CheckpointReader& reader_;
  std::string name_;
};

/// The tensors that a checkpoint has of one tracked thing, such as "model". Throws InputError.
TensorMap load_from_checkpoint(const fs::path& checkpoint, const std::string& tracked);

/// How a tensor without gaps is stored: as it lies in memory. Throws InputError for a type that
/// safetensors lacks.
runtime::TensorType stored_type_of(const std::string& name, const at::Tensor& dense);

}  // namespace dtrain::detail
