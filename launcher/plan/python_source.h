#pragma once

#include <set>
#include <string>
#include <string_view>

namespace dtrain::launch {

/// What can be told of Python code without running it. Comments and strings do not count.
struct PythonSource {
  /// `from a import b` gives both `a` and `a.b`. A relative name keeps its leading dots.
  std::set<std::string> imports;
  /// Every word of the code, so `a.b()` gives `a` and `b`.
  std::set<std::string, std::less<>> words;

  /// Whether it imports that module, or a part of it.
  bool has_import(const std::string& module) const;
};

/// Takes any bytes, and makes what it can of code that Python would refuse.
PythonSource scan_python(std::string_view code);

}  // namespace dtrain::launch
