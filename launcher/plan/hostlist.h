#pragma once

#include <string>
#include <vector>

namespace dtrain::launch {

inline constexpr std::size_t kMaxHosts = 65536;

/// Splits at the commas that are not inside brackets.
std::vector<std::string> split_host_list(const std::string& text);

/// Expands SLURM's notation: `n[08-10,15]` keeps its zeros, and several groups multiply, the
/// leftmost slowest. Throws InputError.
std::vector<std::string> expand_hosts(const std::string& pattern);

}  // namespace dtrain::launch
