#pragma once

#include "dtrain/data/task_data.h"
#include "dtrain/tensors.h"

namespace dtrain::detail {

/// Tracked in a checkpoint, it refuses to let a run go on with other data than it began with.
class DataGuard {
 public:
  DataGuard(const TaskData& data, bool warns);

  TensorMap state_dict() const { return state_; }
  /// Throws InputError. A checkpoint of format 1 has nothing to compare, and passes.
  void load_state_dict(const TensorMap& saved) const;

 private:
  std::vector<std::string> class_names_;
  TensorMap state_;
  bool warns_;
};

}  // namespace dtrain::detail
