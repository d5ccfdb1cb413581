#pragma once

#include <cstdint>
#include <vector>

#include <ATen/core/Tensor.h>

#include "dtrain/config/config.h"

namespace dtrain {

struct Batch {
  at::Tensor inputs;   ///< float32, one row per sample.
  at::Tensor targets;  ///< int64 class indices.
};

/// Labelled samples that are held in memory.
class TensorDataset {
 public:
  /// `inputs` has a row per sample. Bytes are kept as they are and scaled to [0, 1] per batch.
  TensorDataset(at::Tensor inputs, const at::Tensor& targets);

  std::int64_t size() const { return inputs_.size(0); }
  std::vector<std::int64_t> sample_shape() const { return inputs_.sizes().slice(1).vec(); }

  /// `indices` may be empty.
  Batch batch(const at::Tensor& indices) const;

 private:
  at::Tensor inputs_;
  at::Tensor targets_;
};

struct DataSplits {
  TensorDataset train;
  TensorDataset test;
  std::int64_t classes;
};

/// Throws InputError naming the file that is missing or damaged.
DataSplits load_data(const DataConfig& config);

}  // namespace dtrain
