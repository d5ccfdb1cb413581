#include "launcher/doctor/checks.h"

#include <net/if.h>
#include <sys/resource.h>
#include <unistd.h>

#include "dtrain/text.h"
#include "launcher/plan/gpus.h"
#include "runtime/ipc/addresses.h"

namespace dtrain::launch {
namespace {

constexpr std::uintmax_t kGibibyte = 1 << 30;

Finding judge(bool is_fine, const char* otherwise, std::string text, const std::string& remedy) {
  return {is_fine ? "ok" : otherwise, std::move(text), is_fine ? "" : remedy};
}

std::string in_gibibytes(std::uintmax_t bytes) {
  return strf("{:.2f} GiB", static_cast<double>(bytes) / kGibibyte);
}

rlimit limit_of(int resource) {
  rlimit limit{};
  ::getrlimit(resource, &limit);
  return limit;
}

std::uintmax_t free_bytes(const fs::path& folder) {
  std::error_code error;
  const std::uintmax_t available = fs::space(folder, error).available;
  return error ? 0 : available;
}

void check_devices(const Machine& machine, std::vector<Finding>& findings) {
  const auto memory =
      static_cast<std::uintmax_t>(::sysconf(_SC_PHYS_PAGES) * ::sysconf(_SC_PAGESIZE));
  const VisibleGpus gpus = find_gpus(machine.environment);
  findings.push_back({"ok", strf("{}, {}, {} of memory", count_of(machine.cores, "core"),
                                 count_of(gpus.count(), "GPU"), in_gibibytes(memory))});
  if (!gpus.problem.empty()) {
    findings.push_back({"problem", "the GPUs cannot be counted: " + gpus.problem,
                        "mend the driver until nvidia-smi works"});
  } else if (gpus.count() == 0 && !list_directory("/proc/driver/nvidia/gpus").empty()) {
    findings.push_back({"warning", "the driver has GPUs that this process cannot see",
                        "unset or correct CUDA_VISIBLE_DEVICES, or ask the scheduler for GPUs"});
  }
}

void check_limits(std::vector<Finding>& findings) {
  const rlim_t files = limit_of(RLIMIT_NOFILE).rlim_cur;
  findings.push_back(judge(files >= 1024, "warning", strf("{} open files a process", files),
                           "raise `ulimit -n`: Gloo needs a socket for every other rank"));
  if (const rlim_t bytes = limit_of(RLIMIT_FSIZE).rlim_cur; bytes != RLIM_INFINITY) {
    findings.push_back({"warning", strf("files may have at most {} bytes", bytes),
                        "set `ulimit -f unlimited`: it bounds checkpoints and shared memory, and "
                        "turns snapshots off"});
  }
  if (!list_directory("/sys/class/infiniband").empty()) {
    const bool is_unlimited = limit_of(RLIMIT_MEMLOCK).rlim_cur == RLIM_INFINITY;
    findings.push_back(
        judge(is_unlimited, "warning",
              strf("InfiniBand, with {}limited locked memory", is_unlimited ? "un" : ""),
              "set `ulimit -l unlimited`, or NCCL cannot register its buffers"));
  }
}

void check_storage(std::vector<Finding>& findings) {
  const std::uintmax_t shared = free_bytes("/dev/shm");
  findings.push_back(judge(
      shared >= kGibibyte, "warning", in_gibibytes(shared) + " of shared memory free in /dev/shm",
      "enlarge it (in Docker, --shm-size=8g): NCCL and Python's DataLoader use it"));
  const bool is_writable = ::access(".", W_OK) == 0;
  findings.push_back(judge(is_writable && free_bytes(".") >= kGibibyte, "warning",
                           is_writable
                               ? in_gibibytes(free_bytes(".")) + " free in the working directory"
                               : "the working directory is not writable",
                           "put runs elsewhere with --run-dir"));
}

void check_network(const Machine& machine, std::vector<Finding>& findings) {
  std::vector<std::string> interfaces;
  for (const std::string& address : own_addresses())
    interfaces.push_back(strf("{} {}", interface_of(address), address));
  findings.push_back({"ok", interfaces.empty()
                                ? "no interface but loopback, which is enough for one node"
                                : "interfaces: " + join(interfaces, ", ")});
  for (const std::string& name : split(value_of(machine.environment, "GLOO_SOCKET_IFNAME"), ',')) {
    if (::if_nametoindex(name.c_str()) != 0) continue;
    findings.push_back(
        {"problem",
         strf("GLOO_SOCKET_IFNAME names {}, which is no interface here", in_quotes(name)),
         "unset it, and dtrain chooses the interface by the route"});
  }
}

}  // namespace

std::vector<Finding> check_machine(const Machine& machine) {
  std::vector<Finding> findings;
  check_devices(machine, findings);
  check_limits(findings);
  check_storage(findings);
  check_network(machine, findings);
  return findings;
}

}  // namespace dtrain::launch
