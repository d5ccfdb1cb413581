#pragma once

#include <set>
#include <string>
#include <string_view>

namespace dtrain::launch {

/// What can be told of Python code without running it. Comments and strings do not count.
struct PythonSource {
  /// `from a import b` gives both `a` and `a.b`. A relative name keeps its leading dots.
  std::set<std::string> imports;
  bool makes_torch_group = false;  ///< It names a function or class of torch.distributed that does.
  bool names_launch = false;       ///< As in torch_xla.launch.
  bool uses_spmd = false;

  /// Whether it imports that module, or a part of it.
  bool has_import(const std::string& module) const;

  void merge(PythonSource other);
};

/// Takes any bytes, and makes what it can of code that Python would refuse.
PythonSource scan_python(std::string_view code);

}  // namespace dtrain::launch
