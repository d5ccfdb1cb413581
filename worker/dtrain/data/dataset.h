#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <vector>

#include "dtrain/config/config.h"
#include "dtrain/data/transform.h"
#include "dtrain/tensors.h"

namespace dtrain {

/// The names under which the built-in readers and tasks keep a batch's tensors.
inline constexpr const char* kInputs = "inputs";
inline constexpr const char* kTargets = "targets";
inline constexpr const char* kTokens = "tokens";

/// Fills a window of tokens that is not full.
inline constexpr int kNoToken = -1;

/// The common case of a batch of named tensors.
struct Batch {
  at::Tensor inputs;   ///< float32, one row per sample.
  at::Tensor targets;  ///< int64 class indices, or the numbers to predict.
};

/// What tells one data set from another when a run is resumed.
struct DataIdentity {
  std::uint32_t fingerprint = 0;
  std::vector<std::string> class_names;  ///< By number, where the data names them.
};

/// Samples of named tensors, read a batch at a time. Copies are cheap, and threads may share one.
class Dataset {
 public:
  /// Both return new tensors with a row for each of the `indices`, of which there may be none.
  using TensorReader = std::function<TensorMap(const at::Tensor& indices)>;
  using Reader = std::function<Batch(const at::Tensor& indices)>;

  /// Inputs with their classes. The inputs may be of any type; bytes stand for 0 to 1.
  Dataset(std::int64_t size, std::vector<std::int64_t> sample_shape, Reader reader);

  /// With these two, tensors keep their types until `with` gives the inputs a transform.
  /// `all_targets` spares reading every sample to learn them.
  static Dataset from_tensors(const TensorMap& tensors);
  static Dataset from_reader(std::int64_t size, std::vector<std::int64_t> sample_shape,
                             TensorReader reader, at::Tensor all_targets = {});

  std::int64_t size() const { return size_; }

  /// Of one view of the inputs, after the transform.
  std::vector<std::int64_t> sample_shape() const;

  /// `epoch` matters only to random transforms.
  TensorMap tensors(const at::Tensor& indices, std::int64_t epoch = 0) const;
  Batch batch(const at::Tensor& indices, std::int64_t epoch = 0) const;

  /// These three are of all samples as they are stored, without the transform.
  TensorMap read_all(c10::Device device = c10::kCPU) const;
  at::Tensor targets() const;
  std::int64_t stored_bytes() const;

  Dataset subset(const at::Tensor& indices) const;

  /// With `transform` in place of its own. Throws InputError if that does not fit the samples.
  Dataset with(Transform transform) const;
  bool has_transform() const { return transform_.has_value(); }

  /// With the tensor `name` of each batch converted, before the transform.
  Dataset converted(const std::string& name,
                    std::function<at::Tensor(const at::Tensor&)> convert) const;

  /// Whether it is known to give the same samples at each reading, and to give them cheaply.
  bool holds_tensors() const { return holds_tensors_; }

  /// A copy on `device`, where batches are then gathered and augmented.
  Dataset resident_on(c10::Device device) const;
  bool is_resident() const { return is_resident_; }

  /// The readers of files set this. A subset or a transform does not change it.
  const DataIdentity& identity() const { return *identity_; }
  Dataset identified_as(DataIdentity identity) const;

 private:
  Dataset() = default;

  std::int64_t size_ = 0;
  std::vector<std::int64_t> stored_shape_;
  TensorReader reader_;
  at::Tensor targets_;
  std::optional<Transform> transform_;
  bool holds_tensors_ = false;
  bool is_resident_ = false;
  std::shared_ptr<const DataIdentity> identity_ = std::make_shared<const DataIdentity>();
};

/// Samples that are held in memory, or mapped into it. `inputs` has a row for each.
/// Targets that are one integer each are classes, and become int64. Others keep their type.
struct TensorDataset : Dataset {
  TensorDataset(const at::Tensor& inputs, const at::Tensor& targets);
};

struct DataSplits {
  Dataset train;
  Dataset test;
  std::int64_t classes;
};

/// Reads the configured data as classes, without transforms. It starts no thread, so it may come
/// before a fork. Throws InputError naming the file that is missing or damaged. `load_task_data`
/// reads all other kinds too.
DataSplits load_data(const DataConfig& config);

}  // namespace dtrain
