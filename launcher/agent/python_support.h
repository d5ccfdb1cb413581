#pragma once

#include "dtrain/files.h"
#include "launcher/plan/rank_plan.h"

namespace dtrain::launch {

/// The files of launcher/python/, which are built into the launcher. Python imports them as a zip
/// archive straight from memory, so there is nothing to install and nothing to clean up.
class PythonSupport {
 public:
  PythonSupport();

  /// Makes a Python that starts with `environment` answer requests for its stacks.
  void hook_into(Environment& environment) const;

  /// The command of a template for the job's script or module.
  std::vector<std::string> template_command(const Job& job) const;

 private:
  MemoryFile archive_;
};

}  // namespace dtrain::launch
