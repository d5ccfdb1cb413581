#pragma once

#include <optional>

#include "dtrain/json.h"
#include "dtrain/run_directory.h"
#include "runtime/rank/environment.h"

namespace dtrain::launch {

/// All that a tracker is told of a run but for its metrics, with the secrets masked.
class RunDescription {
 public:
  /// The secrets in `environment` are masked too. `run` must outlive this.
  RunDescription(const RunDirectory& run, const Environment& environment);

  /// Its `name`, `state`, `parameters` and `summary`, as JSON. Throws std::system_error.
  const std::string& text();

  /// As of the last `text`.
  bool is_running() const { return is_running_; }

  /// The final weights and what goes with them, each with a `name`, a `path`, and a `stamp` that
  /// changes with it. Weights that are only in a checkpoint are written to `scratch`, unless `sent`
  /// has their stamp. Throws std::runtime_error.
  Json files(const fs::path& scratch, const Json& sent) const;

  std::string masked(const std::string& text) const;

 private:
  const RunDirectory& run_;
  std::vector<std::string> secrets_;
  std::string text_;
  std::string stamp_;  // of the files that the text was made from
  bool is_running_ = true;
};

}  // namespace dtrain::launch
