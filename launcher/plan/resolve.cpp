#include "launcher/plan/resolve.h"

#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <fstream>
#include <random>

#include "dtrain/config/scalar.h"
#include "dtrain/error.h"
#include "dtrain/text.h"
#include "launcher/plan/topology.h"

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

std::string first_line_of(const fs::path& file) {
  std::error_code ignored;
  const std::string start =
      fs::is_regular_file(file, ignored) ? try_read_file(file, 256).value_or("") : "";
  return start.substr(0, start.find('\n'));
}

// torchrun would hand these to Python, which cannot run them.
bool is_clearly_a_program(const std::string& target, const Machine& machine) {
  if (to_lower(target).ends_with(".py")) return false;
  std::error_code ignored;
  if (!fs::exists(target, ignored)) {
    return !contains(target, "/") && !find_program(target, machine.environment).empty();
  }
  const std::string line = first_line_of(target);
  return contains(target, "/") && is_executable(target) &&
         (line.starts_with("\177ELF") || (line.starts_with("#!") && !contains(line, "python")));
}

bool is_python_or_a_script_for_it(const fs::path& program) {
  const std::string line = first_line_of(program);
  if (line.starts_with("#!")) return contains(line, "python");
  return program.filename().native().starts_with("python");
}

Job::Kind classify(const JobRequest& request, const Machine& machine) {
  const LaunchOptions& options = request.options;
  if (options.module && (options.no_python || options.run_path)) {
    throw InputError("--module cannot go with --no-python or --run-path; give only one of them");
  }
  if (request.target.empty()) return Job::Kind::kWorker;
  if (options.module) return Job::Kind::kPython;
  const std::string& target = request.target[0];
  if (!options.run_path && (options.no_python || is_clearly_a_program(target, machine)))
    return Job::Kind::kProgram;
  std::error_code ignored;
  if (fs::exists(target, ignored)) return Job::Kind::kPython;
  if (!options.command.empty()) return Job::Kind::kProgram;
  throw InputError(
      strf("there is no file {}; the target is a config (.yaml), a Python script, "
           "a module after -m, or a program after --no-python",
           in_quotes(target)));
}

bool is_linked_with_our_library(const fs::path& program) {
  // Put together here, so that the launcher does not carry the mark itself.
  const std::string mark = strf("dtrain fork protocol {}", 1);
  std::ifstream file(first_line_of(program).starts_with("\177ELF") ? program : "",
                     std::ios::binary);
  std::string window(mark.size() + (1 << 20), '\0');
  while (file.read(window.data() + mark.size(), 1 << 20).gcount() > 0) {
    if (::memmem(window.data(), window.size(), mark.data(), mark.size()) != nullptr) return true;
    window.replace(0, mark.size(), window, window.size() - mark.size());
  }
  return false;
}

std::string obstacle_to_forking(const Job& job) {
  if (job.kind != Job::Kind::kProgram) return "";
  const auto& target = job.request.target;
  if (job.runs_python) return "Python is started by way of --no-python; name the script without it";
  if (!is_linked_with_our_library(find_program(target[0], job.machine.environment))) {
    return in_quotes(target[0]) + " is not linked with the dtrain library";
  }
  const bool differs =
      std::ranges::any_of(target, [](const auto& word) { return contains(word, "${local_rank}"); });
  return differs || job.options().local_rank ? "the program's arguments differ by rank" : "";
}

void choose_start_method(Job& job) {
  const LaunchOptions& options = job.options();
  job.forks = options.start_method == StartMethod::kAuto
                  ? job.kind == Job::Kind::kWorker || !options.preload.empty()
                  : options.start_method != StartMethod::kSpawn;
  if (!options.preload.empty() && (!job.forks || job.kind != Job::Kind::kPython)) {
    throw InputError("--preload is for a Python script or module with --start-method fork");
  }
  if (const std::string obstacle = job.forks ? obstacle_to_forking(job) : ""; !obstacle.empty()) {
    job.forks = false;
    job.notes.push_back(cannot_fork_note(obstacle));
  }
}

std::vector<std::string> assign_devices(const Job& job) {
  Environment environment = job.options().env;
  environment.insert(job.machine.environment.begin(), job.machine.environment.end());
  const auto visible = environment.find("CUDA_VISIBLE_DEVICES");
  std::vector<std::string> devices;
  if (visible == environment.end()) {
    for (int index = 0; index < job.ranks; ++index) devices.push_back(std::to_string(index));
    return devices;
  }
  for (const std::string& device : split(visible->second, ',')) devices.emplace_back(trim(device));
  if (std::ssize(devices) < job.ranks) {
    throw InputError(
        strf("--virtual-local-rank needs a device for each of {}, but CUDA_VISIBLE_DEVICES is {}",
             count_of(job.ranks, "rank"), in_quotes(visible->second)));
  }
  return devices;
}

}  // namespace

Job resolve(JobRequest request, Machine machine) {
  Job job{.request = std::move(request), .machine = std::move(machine)};
  const LaunchOptions& options = job.options();
  job.run_id = options.rdzv_id.empty() || options.standalone ? random_id() : options.rdzv_id;
  job.ranks = count_ranks(options.nproc_per_node, job.machine);
  job.kind = classify(job.request, job.machine);
  if (job.kind == Job::Kind::kWorker) job.runner = find_worker(job.machine);
  if (job.kind == Job::Kind::kPython) job.runner = find_python(job.machine);
  job.runs_python = job.kind == Job::Kind::kProgram
                        ? is_python_or_a_script_for_it(
                              find_program(job.request.target[0], job.machine.environment))
                        : job.kind == Job::Kind::kPython;
  choose_start_method(job);
  if (options.virtual_local_rank) job.devices = assign_devices(job);
  if (options.numa_binding != NumaBinding::kNone) {
    job.cpus = plan_cpus(read_topology(job.machine.environment), options.numa_binding, job.ranks);
  }
  return job;
}

std::string random_id() {
  std::random_device random;
  return strf("{:08x}{:08x}", random(), random());
}

std::string cannot_fork_note(const std::string& reason) {
  return "spawning the ranks, because they cannot be forked: " + reason;
}

}  // namespace dtrain::launch
