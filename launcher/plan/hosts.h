#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace dtrain::launch {

struct Host {
  std::string name;
  std::string user;
  /// The devices to use, a rank each. Empty where the host's line gives no count.
  std::vector<int> slots;

  /// As ssh takes it.
  std::string destination() const { return user.empty() ? name : user + "@" + name; }

  bool operator==(const Host&) const = default;
};

/// Reads a hostfile of DeepSpeed, Open MPI, MPICH or Horovod. Hosts keep the order of their first
/// line, and a repeated host adds its slots. Throws one InputError for all bad lines.
std::vector<Host> parse_hostfile(std::string_view bytes, const std::string& file_name);

/// Reads `a:2,b:4`. Throws InputError.
std::vector<Host> parse_host_list(const std::string& text);

/// Applies `--include` or `--exclude`, written as in `a@b:0,2`. Throws InputError.
std::vector<Host> select_hosts(std::vector<Host> hosts, const std::string& include,
                               const std::string& exclude);

}  // namespace dtrain::launch
