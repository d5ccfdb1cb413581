#pragma once

#include "dtrain/files.h"
#include "launcher/plan/rank_plan.h"

namespace dtrain::launch {

/// The files of launcher/python/, which are built into the launcher. Python imports them as a zip
/// archive straight from memory, so there is nothing to install and nothing to clean up.
class PythonSupport {
 public:
  PythonSupport();

  /// `ulimit -f` also limits a file in memory.
  static bool fits_file_limit();

  /// Makes a Python that starts with `environment` run the probe.
  void hook_into(Environment& environment) const;

  /// The command of a template for the job's script or module.
  std::vector<std::string> template_command(const Job& job) const;

  /// The command with which `python` runs `main` of one of those modules, without the probe.
  std::vector<std::string> command_for(const std::string& python, const std::string& module) const;

 private:
  MemoryFile archive_;
};

}  // namespace dtrain::launch
