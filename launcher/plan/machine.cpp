#include "launcher/plan/machine.h"

#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>

#include <climits>

#include "dtrain/cpus.h"
#include "dtrain/text.h"
#include "runtime/ipc/addresses.h"

namespace dtrain::launch {
namespace {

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
  std::error_code ignored;
  return {.host = host_name(),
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

std::string read_cgroup_file(const std::string& controller, const std::string& v1_file,
                             const std::string& v2_file) {
  // A group may leave the controller to one above it, and a container may mount only its own.
  for (const auto& [path, is_v2] : cgroup_folders(controller)) {
    if (auto text = try_read_file(path / (is_v2 ? v2_file : v1_file))) return *text;
  }
  return "";
}

}  // namespace dtrain::launch
