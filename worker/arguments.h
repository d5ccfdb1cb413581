#pragma once

#include <optional>
#include <string>
#include <vector>

#include "dtrain/config/config.h"

namespace dtrain {

/// The command line of dtrain-worker.
struct WorkerArguments {
  std::string answer;  ///< For --help and --version: print this, and do nothing else.
  std::string error;   ///< It is thrown by `load_config`, so that a rank can report it.
  bool probes = false;

  std::string config_file;
  std::vector<std::string> overrides;
  std::optional<std::string> run_dir;
  bool resumes = false;

  // What `dtrain evaluate` and `dtrain predict` pass.
  std::string evaluated_run;
  std::string predicting_run;
  std::string weights;
  std::string input;
  std::string output;
  std::string split;
  bool prints_json = false;

  bool uses_a_model() const { return !evaluated_run.empty() || !predicting_run.empty(); }

  /// Throws InputError.
  Config load_config() const;
};

WorkerArguments parse_worker_arguments(int argc, const char* const* argv);

}  // namespace dtrain
