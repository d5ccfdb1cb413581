#include "runtime/rank/cgroups.h"

#include <algorithm>

#include "dtrain/text.h"

namespace dtrain {

std::string CgroupFolder::read(const char* v1_file, const char* v2_file) const {
  return try_read_file(path / (is_v2 ? v2_file : v1_file)).value_or("");
}

std::vector<CgroupFolder> cgroup_folders(const std::string& controller) {
  // Lines are "id:controllers:path". That of v2 comes last and names no controller.
  for (const std::string& line : split(try_read_file("/proc/self/cgroup").value_or(""), '\n')) {
    const auto fields = split(line, ':');
    if (fields.size() < 3) continue;
    const bool is_v2 = fields[1].empty();
    if (!is_v2 && !contains("," + fields[1] + ",", "," + controller + ",")) continue;
    const fs::path mount = is_v2 ? "/sys/fs/cgroup" : "/sys/fs/cgroup/" + controller;
    std::vector<CgroupFolder> folders;
    for (fs::path group = fs::path(fields[2]).relative_path();; group = group.parent_path()) {
      folders.push_back({mount / group, is_v2});
      if (group.empty()) return folders;
    }
  }
  return {};
}

Memory read_memory() {
  const std::string machine = try_read_file("/proc/meminfo").value_or("");
  Memory memory{number_after(machine, "MemTotal:") << 10, number_after(machine, "MemAvailable:")
                                                              << 10};
  // A scheduler sets its limit on a group above ours.
  for (const CgroupFolder& group : cgroup_folders("memory")) {
    const auto limit = to_integer(trim(group.read("memory.limit_in_bytes", "memory.max")));
    const auto used = to_integer(trim(group.read("memory.usage_in_bytes", "memory.current")));
    if (!limit || !used || *limit >= memory.total + *used) continue;
    const std::string kinds = group.read("memory.stat", "memory.stat");
    const std::string prefix = group.is_v2 ? "" : "total_";
    const std::int64_t cache =
        number_after(kinds, prefix + "inactive_file") + number_after(kinds, prefix + "active_file");
    memory = {std::min(memory.total, *limit), std::min(memory.available, *limit - *used + cache)};
  }
  return memory;
}

std::int64_t number_after(const std::string& table, const std::string& label) {
  for (const std::string& line : split(table, '\n')) {
    if (line.starts_with(label)) return std::strtoll(line.c_str() + label.size(), nullptr, 10);
  }
  return 0;
}

}  // namespace dtrain
