// Prints the milliseconds that an all-reduce of floats takes, on the ranks that a launcher starts.
// Usage: all-reduce-load auto|gloo MIB REPEATS
#include <chrono>

#include "dtrain/distributed/group.h"
#include "dtrain/log/logger.h"
#include "dtrain/runtime/rank_main.h"

int main(int argc, char** argv) {
  using namespace dtrain;
  if (argc != 4) return 2;
  keep_freed_memory();
  const Group group =
      Group::from_environment({argv[1] == std::string("gloo") ? Backend::kGloo : Backend::kAuto});
  const at::Tensor tensor = at::zeros({std::stoll(argv[2]) << 18});
  const int repeats = std::stoi(argv[3]);
  for (int warm_up = 0; warm_up < 3; ++warm_up) group.all_reduce(tensor);
  const auto start = std::chrono::steady_clock::now();
  for (int repeat = 0; repeat < repeats; ++repeat) group.all_reduce(tensor);
  log_info(
      std::chrono::duration<double, std::milli>(std::chrono::steady_clock::now() - start).count() /
      repeats);
  group.barrier();
}
