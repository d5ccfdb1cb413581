#include "dtrain/cpus.h"

#include <sched.h>

#include <array>

namespace dtrain {
namespace {

// One cpu_set_t holds 1024 CPUs; Linux allows 8192.
using CpuMask = std::array<cpu_set_t, 8>;

}  // namespace

std::vector<int> allowed_cpus(int process) {
  CpuMask mask{};
  if (::sched_getaffinity(process, sizeof mask, mask.data()) != 0)
    return process == 0 ? std::vector{0} : std::vector<int>();
  std::vector<int> cpus;
  for (int cpu = 0; cpu < static_cast<int>(8 * sizeof mask); ++cpu) {
    if (CPU_ISSET_S(cpu, sizeof mask, mask.data())) cpus.push_back(cpu);
  }
  return cpus;
}

void bind_to_cpus(const std::vector<int>& cpus) {
  CpuMask mask{};
  for (const int cpu : cpus) CPU_SET_S(cpu, sizeof mask, mask.data());
  ::sched_setaffinity(0, sizeof mask, mask.data());
}

}  // namespace dtrain
