#include "launcher/plan/resolve.h"

#include <algorithm>

#include "dtrain/config/scalar.h"
#include "dtrain/error.h"
#include "dtrain/random_id.h"
#include "dtrain/text.h"
#include "launcher/plan/topology.h"

namespace dtrain::launch {
namespace {

std::string read_input(const fs::path& file, std::string_view option) {
  constexpr std::size_t kLongest = 16 << 20;
  try {
    std::string content = read_file(file, kLongest);
    if (content.size() == kLongest)
      throw InputError(strf("{}: {} is over 16 MiB long", option, in_quotes(file.native())));
    return content;
  } catch (const std::system_error& error) {
    throw InputError(strf("{}: {}", option, error.what()));
  }
}

int count_ranks(const std::string& asked, const Machine& machine) {
  if (asked.empty()) return 1;
  if (const auto count = config::parse_integer(asked)) return static_cast<int>(*count);
  const std::string word = to_lower(asked);
  if (word == "gpu" && machine.gpus == 0) {
    throw InputError(
        strf("--nproc-per-node gpu: {} has no visible NVIDIA GPU; give a number, auto or cpu",
             machine.host));
  }
  return word != "cpu" && machine.gpus > 0 ? machine.gpus : machine.cores;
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
  const auto listed =
      visible == environment.end() ? std::nullopt : std::optional(split(visible->second, ','));
  const std::vector<int>& slots = job.request.slots;
  const bool gpus_are_hidden = listed && (listed->empty() || listed->front() == "-1");
  if (!job.options().virtual_local_rank && (slots.empty() || gpus_are_hidden)) return {};
  std::vector<std::string> devices;
  for (std::size_t rank = 0; std::cmp_less(rank, job.ranks); ++rank) {
    const std::size_t slot = slots.empty() ? rank : static_cast<std::size_t>(slots[rank]);
    if (listed && slot >= listed->size()) {
      throw InputError(strf(
          "{} needs a device for each of {}, but CUDA_VISIBLE_DEVICES is {}, which has no entry {}",
          slots.empty() ? "--virtual-local-rank" : "the host", count_of(job.ranks, "rank"),
          in_quotes(visible->second), slot));
    }
    devices.emplace_back(listed ? trim((*listed)[slot]) : std::to_string(slot));
  }
  return devices;
}

std::vector<std::vector<int>> assign_cpus(const Job& job) {
  const LaunchOptions& options = job.options();
  Environment environment = job.machine.environment;
  if (!job.devices.empty()) environment["CUDA_VISIBLE_DEVICES"] = join(job.devices, ",");
  if (options.numa_binding != NumaBinding::kNone)
    return plan_cpus(read_topology(environment), options.numa_binding, job.ranks);
  // Beside a GPU, the cores to prefer are those of its NUMA node, which is --numa-binding's work.
  if (!job.is_tuned() || options.no_pinning || job.ranks == 1 || job.machine.gpus > 0) return {};
  auto shares = share_cpus(read_topology(environment), job.ranks);
  for (const auto& [name, value] : options.env) environment[name] = value;
  const std::int64_t threads = to_integer(value_of(environment, "OMP_NUM_THREADS")).value_or(1);
  if (!shares.empty() && threads > std::ssize(shares[0])) shares.clear();
  return shares;
}

std::vector<Host> read_hosts(const LaunchOptions& options) {
  if (!options.hostfile.empty() && !options.hosts.empty())
    throw InputError("--hostfile and --hosts cannot go together; give one of them");
  if (!options.has_hosts()) {
    if (!options.include.empty() || !options.exclude.empty())
      throw InputError("--include and --exclude need --hostfile or --hosts");
    return {};
  }
  return select_hosts(
      options.hosts.empty()
          ? parse_hostfile(read_input(options.hostfile, "--hostfile"), shown_path(options.hostfile))
          : parse_host_list(options.hosts),
      options.include, options.exclude);
}

}  // namespace

Rendezvous arrange_rendezvous(const LaunchOptions& options, const Environment& environment) {
  Rendezvous rendezvous = plan_rendezvous(options, environment, read_hosts(options));
  rendezvous.secret =
      trim(options.secret_file.empty() ? value_of(environment, kSecretVariable)
                                       : read_input(options.secret_file, "--secret-file"));
  if (rendezvous.secret.empty() && !options.secret_file.empty()) {
    throw InputError(
        strf("--secret-file: {} is empty; fill it, for example with `openssl rand -hex 32`",
             in_quotes(options.secret_file.native())));
  }
  if (rendezvous.secret.empty() && !rendezvous.hosts.empty())
    rendezvous.secret = random_id() + random_id() + random_id();
  return rendezvous;
}

Job resolve(JobRequest request, Machine machine) {
  Job job{.request = std::move(request), .machine = std::move(machine)};
  const LaunchOptions& options = job.options();
  const Rendezvous& rendezvous = job.rendezvous();
  job.run_id = rendezvous.job_id.empty() ? random_id() : rendezvous.job_id;
  if (!rendezvous.hosts.empty()) return job;  // each host resolves the rest for itself
  if (rendezvous.nodes.max > 1 && rendezvous.secret.empty()) {
    job.notes.emplace_back(
        "warning: the job has no secret, so anyone who can reach its port can join it; set "
        "DTRAIN_SECRET or give --secret-file on every node");
  }
  job.ranks = job.request.slots.empty() ? count_ranks(options.nproc_per_node, job.machine)
                                        : static_cast<int>(job.request.slots.size());
  if (rendezvous.nodes.max == 1 && options.stdin_rank >= job.ranks) {
    throw InputError(
        strf("--stdin-rank is {}, but the last rank is {}", *options.stdin_rank, job.ranks - 1));
  }
  job.kind = classify(job.request, job.machine);
  if (job.kind == Job::Kind::kWorker) job.runner = find_worker(job.machine);
  if (job.kind == Job::Kind::kPython) job.runner = find_python(job.machine);
  job.runs_python = job.kind == Job::Kind::kProgram
                        ? is_python_or_a_script_for_it(
                              find_program(job.request.target[0], job.machine.environment))
                        : job.kind == Job::Kind::kPython;
  choose_start_method(job);
  job.devices = assign_devices(job);
  job.cpus = assign_cpus(job);
  return job;
}

}  // namespace dtrain::launch
