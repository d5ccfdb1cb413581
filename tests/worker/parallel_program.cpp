// Exercises Parallel for tests/e2e/test_library.py. Usage: parallel-program fork|spawn FAULT
#include <unistd.h>

#include <csignal>
#include <iostream>

#include <ATen/Parallel.h>

#include "dtrain/log/logger.h"
#include "dtrain/parallel.h"

int main(int argc, char** argv) {
  using namespace dtrain;
  if (argc != 3) return 2;
  const std::string fault = argv[2];
  std::cout << "main begins\n";

  at::set_num_threads(2);
  const at::Tensor built_once = (at::ones({400, 400}).mm(at::ones({400, 400})) * 0) + ::getpid();
  const Parallel parallel(
      {.nproc_per_node = 3,
       .start_method = argv[1] == std::string("fork") ? StartMethod::kFork : StartMethod::kSpawn,
       .launch = {.env = {{"OMP_NUM_THREADS", "2"}}, .max_restarts = fault == "once" ? 1 : 0}});
  const int first = parallel.run([&](const Group& group) {
    const bool is_first_attempt = std::getenv("TORCHELASTIC_RESTART_COUNT") == std::string("0");
    if (group.rank() == 1 && fault == "throw") throw std::runtime_error("out of ideas");
    if (group.rank() == 1 && fault == "once" && is_first_attempt) std::raise(SIGKILL);
    if (group.rank() == 1 && fault == "leave") std::_Exit(0);
    const auto builder = (built_once + 0).max().item<int>();
    const bool is_shared =
        world().all_reduce(builder, Reduction::kMin) == group.all_reduce(builder, Reduction::kMax);
    log_info(group.size(), " ranks, ", is_shared ? "one model" : "a model each");
  });
  if (first != 0) return first;
  const int second =
      parallel.run([](const Group& group) { log_info("again ", group.all_reduce(1)); });
  std::cout << "main ends\n";
  return second;
}
