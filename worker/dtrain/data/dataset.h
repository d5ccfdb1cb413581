#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <vector>

#include <ATen/core/Tensor.h>

#include "dtrain/config/config.h"
#include "dtrain/data/transform.h"

namespace dtrain {

struct Batch {
  at::Tensor inputs;   ///< float32, one row per sample.
  at::Tensor targets;  ///< int64 class indices.
};

/// What tells one data set from another when a run is resumed.
struct DataIdentity {
  std::uint32_t fingerprint = 0;
  std::vector<std::string> class_names;  ///< By number, where the data names them.
};

/// Labelled samples, read a batch at a time. Copies are cheap, and threads may share one.
class Dataset {
 public:
  /// Returns new tensors with the samples at `indices`, which may be empty. They may be of any
  /// type; bytes stand for 0 to 1.
  using Reader = std::function<Batch(const at::Tensor& indices)>;

  Dataset(std::int64_t size, std::vector<std::int64_t> sample_shape, Reader reader);

  std::int64_t size() const { return size_; }

  /// Of one view, after the transform.
  std::vector<std::int64_t> sample_shape() const;

  /// `epoch` matters only to random transforms.
  Batch batch(const at::Tensor& indices, std::int64_t epoch = 0) const;

  Dataset subset(const at::Tensor& indices) const;

  /// With `transform` in place of its own. Throws InputError if that does not fit the samples.
  Dataset with(Transform transform) const;

  /// The readers of files set this. A subset or a transform does not change it.
  const DataIdentity& identity() const { return *identity_; }
  Dataset identified_as(DataIdentity identity) const;

 private:
  std::int64_t size_;
  std::vector<std::int64_t> stored_shape_;
  Reader reader_;
  Transform transform_;
  std::shared_ptr<const DataIdentity> identity_ = std::make_shared<const DataIdentity>();
};

/// Samples that are held in memory, or mapped into it. `inputs` has a row for each.
struct TensorDataset : Dataset {
  TensorDataset(const at::Tensor& inputs, const at::Tensor& targets);
};

struct DataSplits {
  Dataset train;
  Dataset test;
  std::int64_t classes;
};

/// Reads the configured data, without transforms. It starts no thread, so it may come before a
/// fork. Throws InputError naming the file that is missing or damaged.
DataSplits load_data(const DataConfig& config);

}  // namespace dtrain
