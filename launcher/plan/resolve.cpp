#include "launcher/plan/resolve.h"

#include <unistd.h>

#include <random>

#include "dtrain/config/scalar.h"
#include "dtrain/error.h"
#include "dtrain/text.h"

namespace dtrain::launch {
namespace {

int count_ranks(const std::string& asked, const Machine& machine) {
  if (const auto count = config::parse_integer(asked)) return static_cast<int>(*count);
  const std::string word = to_lower(asked);
  if (word == "gpu" && machine.gpus == 0) {
    throw InputError(
        strf("--nproc-per-node gpu: {} has no visible NVIDIA GPU; give a number, auto or cpu",
             machine.host));
  }
  return word != "cpu" && machine.gpus > 0 ? machine.gpus : machine.cores;
}

bool is_executable(const fs::path& file) {
  std::error_code ignored;
  return fs::is_regular_file(file, ignored) && ::access(file.c_str(), X_OK) == 0;
}

fs::path find_beside_launcher_or_on_path(const std::vector<std::string>& names,
                                         const Machine& machine) {
  for (const std::string& name : names) {
    fs::path beside = machine.launcher.parent_path() / name;
    if (is_executable(beside)) return beside;
  }
  for (const std::string& name : names) {
    fs::path found = find_program(name, machine.environment);
    if (!found.empty()) return found;
  }
  return {};
}

fs::path find_worker(const Machine& machine) {
  fs::path worker = find_beside_launcher_or_on_path({"dtrain-worker"}, machine);
  if (worker.empty()) {
    throw NotFoundError(
        strf("training from a config needs dtrain-worker, which is neither beside {} nor on PATH",
             in_quotes(machine.launcher.native())));
  }
  return worker;
}

fs::path find_python(const Machine& machine) {
  const std::string chosen = value_of(machine.environment, "PYTHON_EXEC");
  fs::path python = chosen.empty() ? find_beside_launcher_or_on_path({"python", "python3"}, machine)
                                   : fs::path(chosen);
  if (python.empty()) throw NotFoundError("found no python on PATH; name one in PYTHON_EXEC");
  return python;
}

// torchrun would hand these to Python, which cannot run them.
bool is_clearly_a_program(const std::string& target, const Machine& machine) {
  if (to_lower(target).ends_with(".py")) return false;
  std::error_code ignored;
  if (!fs::exists(target, ignored)) {
    return !contains(target, "/") && !find_program(target, machine.environment).empty();
  }
  const std::string start = try_read_file(target, 128).value_or("");
  const std::string first_line = start.substr(0, start.find('\n'));
  return contains(target, "/") && is_executable(target) &&
         (start.starts_with("\177ELF") ||
          (start.starts_with("#!") && !contains(first_line, "python")));
}

Job::Kind classify(const JobRequest& request, const Machine& machine) {
  const LaunchOptions& options = request.options;
  if (options.module && options.no_python) {
    throw InputError("--module runs Python and --no-python does not; give only one of them");
  }
  if (request.target.empty()) return Job::Kind::kWorker;
  if (options.module) return Job::Kind::kPython;
  const std::string& target = request.target[0];
  if (options.no_python || is_clearly_a_program(target, machine)) return Job::Kind::kProgram;
  std::error_code ignored;
  if (fs::exists(target, ignored)) return Job::Kind::kPython;
  if (!options.command.empty()) return Job::Kind::kProgram;
  throw InputError(
      strf("there is no file {}; the target is a config (.yaml), a Python script, "
           "a module after -m, or a program after --no-python",
           in_quotes(target)));
}

std::string random_id() {
  std::random_device random;
  return strf("{:08x}{:08x}", random(), random());
}

}  // namespace

Job resolve(JobRequest request, Machine machine) {
  Job job{.request = std::move(request), .machine = std::move(machine), .run_id = random_id()};
  job.ranks = count_ranks(job.options().nproc_per_node, job.machine);
  job.kind = classify(job.request, job.machine);
  if (job.kind == Job::Kind::kWorker) job.runner = find_worker(job.machine);
  if (job.kind == Job::Kind::kPython) job.runner = find_python(job.machine);
  return job;
}

}  // namespace dtrain::launch
