#pragma once

#include "dtrain/config/load.h"
#include "dtrain/data/task_data.h"
#include "dtrain/train/saved_model.h"

namespace dtrain::detail {

/// What `dtrain evaluate` or `dtrain predict` was asked.
struct ModelUse {
  fs::path run;
  std::optional<WhichWeights> weights;
  std::vector<config::Setting> overrides;
  fs::path input;  ///< For evaluating, it may be empty.
  fs::path output;
  std::string split;
  bool prints_json = false;
};

/// A run's model on every rank, in evaluation mode. Only rank 0 need see the run's directory.
class TrainedModel {
 public:
  /// A collective. Throws InputError.
  TrainedModel(const ModelUse& use, Group group);

  const Config& config() const { return config_; }
  const DataDescription& description() const { return description_; }
  Task& task() const { return *task_; }

  /// The file or the checkpoint that the weights are from.
  const std::string& source() const { return source_; }

  /// The "train", "validation" or "test" part of the run's own data.
  Dataset own_part(const std::string& split);

  /// `data` as the model takes it.
  Dataset prepared(const Dataset& data) const;

 private:
  const TaskData& own_data();

  Group group_;
  Config config_;
  std::optional<std::int64_t> fold_;  // from 0
  std::optional<TaskData> data_;
  DataDescription description_;
  std::shared_ptr<Task> task_;
  std::string source_;
};

/// The two commands. They are collectives, and rank 0 gives the result.
void evaluate_run(const ModelUse& use, const Group& group);
void predict_from_run(const ModelUse& use, const Group& group);

}  // namespace dtrain::detail
