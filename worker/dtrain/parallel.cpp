// The one part of the library that knows the launcher.
#include "dtrain/parallel.h"

#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <iostream>

#include <ATen/Parallel.h>

#include "dtrain/runtime/rank_main.h"
#include "dtrain/runtime/threads.h"
#include "dtrain/text.h"
#include "launcher/job/run_job.h"
#include "launcher/plan/resolve.h"
#include "runtime/session/stop_signals.h"

namespace dtrain {
namespace {

/// Tells a spawned rank which of the program's calls of `run` it was started for.
constexpr const char* kCallVariable = "DTRAIN_PARALLEL_CALL";

using Body = std::function<void(const Group&)>;

int join_and_run(const GroupOptions& options, const Body& body) {
  return run_as_rank([&] {
    const Group group = detail::set_world(Group::from_environment(options));
    body(group);
    group.shut_down();
    return runtime::StopSignals::exit_status();
  });
}

// What the program would do at its exit, it does once, in the process that started the ranks.
[[noreturn]] void be_a_rank(const GroupOptions& options, const Body& body) {
  exit_at_once(join_and_run(options, body));
}

launch::Job plan_job(const ParallelOptions& options, std::int64_t call) {
  launch::Machine machine = launch::Machine::detect();
  launch::JobRequest request{.options = options.launch,
                             .target = split(read_file("/proc/self/cmdline"), '\0')};
  request.target.pop_back();  // each argument ends in a zero
  request.target[0] = fs::read_symlink("/proc/self/exe");
  request.options.nproc_per_node = std::to_string(options.nproc_per_node);
  request.options.start_method = options.start_method;
  request.options.no_python = request.options.tune = true;
  request.options.env[kCallVariable] = std::to_string(call);
  request.rendezvous = launch::arrange_rendezvous(request.options, machine.environment);
  return launch::resolve(std::move(request), std::move(machine));
}

int supervise(const ParallelOptions& options, std::int64_t call, const Body& body) {
  launch::Job job = plan_job(options, call);
  // Or every forked rank would write it again.
  std::cout.flush();
  std::fflush(nullptr);
  detail::release_operator_threads();
  const auto on_closed_pipe = std::signal(SIGPIPE, SIG_IGN);
  const auto forked_rank = [&] {
    // This process read its settings long before the launcher chose the ranks'.
    keep_freed_memory();
    const auto threads = to_integer(value_of(current_environment(), "OMP_NUM_THREADS"));
    if (threads > 0) at::set_num_threads(static_cast<int>(*threads));
    be_a_rank(options.group, body);
  };
  const int status = launch::run_job(std::move(job), forked_rank).exit_code;
  std::signal(SIGPIPE, on_closed_pipe);
  return status;
}

}  // namespace

int Parallel::run(const Body& body) const {
  static std::int64_t calls = 0;
  const std::int64_t call = calls++;
  const Environment environment = current_environment();
  if (const auto wanted = to_integer(value_of(environment, kCallVariable))) {
    if (call < *wanted) return EXIT_SUCCESS;  // the parent has had that one run
    be_a_rank(options_.group, body);
  }
  if (options_.nproc_per_node < 1 || environment.contains("RANK"))
    return join_and_run(options_.group, body);
  return supervise(options_, call, body);
}

}  // namespace dtrain
