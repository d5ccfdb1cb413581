#include "launcher/plan/machine.h"

#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <array>

#include <climits>

#include "dtrain/cpus.h"
#include "dtrain/text.h"

namespace dtrain::launch {
namespace {

struct CgroupFolder {
  fs::path path;
  bool is_v2 = false;

  std::string read(const char* v1_file, const char* v2_file) const {
    return try_read_file(path / (is_v2 ? v2_file : v1_file)).value_or("");
  }
};

/// Where this process's cgroup for `controller` would be, and those above it, innermost first.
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

std::optional<std::int64_t> cores_by_quota(const CgroupFolder& group) {
  // v2 has "quota period" in one file. Without a limit the quota is "max", or -1 in v1.
  const auto words = split(trim(group.read("cpu.cfs_quota_us", "cpu.max")), ' ');
  const auto quota = words.empty() ? std::nullopt : to_integer(words[0]);
  if (!quota || *quota <= 0) return std::nullopt;
  const auto period =
      to_integer(trim(words.size() > 1 ? words[1] : group.read("cpu.cfs_period_us", "")));
  if (!period || *period <= 0) return std::nullopt;
  return (*quota + *period - 1) / *period;
}

int count_cores() {
  std::int64_t cores = std::ssize(allowed_cpus());
  // Kubernetes and systemd may set the quota on a group above ours.
  for (const CgroupFolder& group : cgroup_folders("cpu"))
    cores = std::min(cores, cores_by_quota(group).value_or(cores));
  return static_cast<int>(cores);
}

std::int64_t count_spare_descriptors() {
  rlimit limit{};
  ::getrlimit(RLIMIT_NOFILE, &limit);
  return static_cast<std::int64_t>(std::min<rlim_t>(limit.rlim_max, INT_MAX)) -
         std::ssize(list_directory("/proc/self/fd"));
}

}  // namespace

Machine Machine::detect() {
  std::array<char, HOST_NAME_MAX + 1> host{};
  ::gethostname(host.data(), host.size() - 1);
  std::error_code ignored;
  return {.host = host.data(),
          .cores = count_cores(),
          .spare_descriptors = count_spare_descriptors(),
          .launcher = fs::read_symlink("/proc/self/exe", ignored),
          .environment = current_environment()};
}

fs::path find_program(const std::string& name, const Environment& environment) {
  if (contains(name, "/")) return name;
  const std::string search =
      environment.contains("PATH") ? environment.at("PATH") : "/bin:/usr/bin";
  fs::path not_executable;
  for (const std::string& directory : split(search, ':')) {
    fs::path candidate = fs::path(directory.empty() ? "." : directory) / name;
    std::error_code ignored;
    if (!fs::is_regular_file(candidate, ignored)) continue;
    if (::access(candidate.c_str(), X_OK) == 0) return candidate;
    if (not_executable.empty()) not_executable = candidate;
  }
  return not_executable;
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

std::string read_cgroup_file(const std::string& controller, const std::string& v1_file,
                             const std::string& v2_file) {
  // A group may leave the controller to one above it, and a container may mount only its own.
  for (const auto& [path, is_v2] : cgroup_folders(controller)) {
    if (auto text = try_read_file(path / (is_v2 ? v2_file : v1_file))) return *text;
  }
  return "";
}

}  // namespace dtrain::launch
