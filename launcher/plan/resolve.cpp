#include "launcher/plan/resolve.h"

#include <algorithm>

#include "dtrain/config/scalar.h"
#include "dtrain/error.h"
#include "dtrain/random_id.h"
#include "dtrain/text.h"
#include "launcher/plan/frameworks.h"
#include "launcher/plan/own_code.h"
#include "launcher/plan/secret.h"
#include "launcher/plan/topology.h"
#include "launcher/plan/tpus.h"

namespace dtrain::launch {
namespace {

VisibleGpus gpus_of(const Job& job, const Environment& environment) {
  return find_gpus(environment, job.options().virtual_local_rank ? DeviceList::kOneEntryEach
                                                                 : DeviceList::kShared);
}

/// For `auto`, `cpu` and `gpu`. A host with slots uses no more than those.
void count_ranks_by_device(Job& job, const std::string& word) {
  std::vector<int>& slots = job.request.slots;
  const VisibleGpus gpus = word == "cpu" ? VisibleGpus() : gpus_of(job, job.users_environment());
  if (word == "gpu" && gpus.count() == 0) {
    // A dry run asks no host, and is often made on a machine without GPUs.
    if (job.options().dry_run && !slots.empty()) return;
    throw InputError(
        strf("--nproc-per-node gpu: {} has no visible NVIDIA GPU, and no AMD one{}; give a "
             "number, auto or cpu",
             job.machine.host, gpus.problem.empty() ? "" : strf(" ({})", gpus.problem)));
  }
  if (!gpus.problem.empty())
    job.notes.push_back("warning: counting cores, since the GPUs cannot be counted: " +
                        gpus.problem);
  job.ranks = gpus.count() > 0 ? gpus.count() : job.machine.cores;
  if (slots.empty()) return;
  if (gpus.count() > 0) std::erase_if(slots, [&](int slot) { return slot >= gpus.count(); });
  if (slots.empty()) {
    throw InputError(
        strf("--nproc-per-node {}: {} has {}, and none is among the chosen slots; "
             "slots count from 0",
             word, job.machine.host, count_of(gpus.count(), "GPU")));
  }
  slots.resize(std::min(slots.size(), static_cast<std::size_t>(job.ranks)));
}

/// For `tpu`, and for `auto` where XLA decides. Nothing if it does not.
std::optional<int> count_ranks_for_xla(const Job& job, const std::string& word,
                                       const PythonSource& code) {
  const bool is_jax = job.framework == Framework::kJax;
  const bool may_use_tpu =
      is_jax || job.framework == Framework::kXla || code.has_import("torch_xla");
  if (word != "tpu" && (word != "auto" || !may_use_tpu)) return std::nullopt;
  const Environment environment = job.users_environment();
  const std::string device = value_of(environment, "PJRT_DEVICE");
  const bool wants_tpu = word == "tpu" || is_jax || device.empty() || device.starts_with("TPU");
  const int chips = wants_tpu ? count_tpu_processes(environment) : 0;
  if (chips == 0 && word == "tpu") {
    throw InputError(
        strf("--nproc-per-node tpu: {} has no TPU; give a number or auto", job.machine.host));
  }
  // Under JAX and SPMD one process drives all chips. torch_xla has no other way on the CPU.
  const bool is_spmd = code.uses_spmd || value_of(environment, "XLA_USE_SPMD") == "1";
  if (chips > 0) return is_jax || is_spmd ? 1 : chips;
  return job.framework == Framework::kXla && device != "CUDA" ? std::optional(1) : std::nullopt;
}

void count_ranks(Job& job, const PythonSource& code) {
  const std::string& asked = job.options().nproc_per_node;
  std::optional<std::int64_t> number = asked.empty() ? 1 : config::parse_integer(asked);
  if (const auto total = job.options().world_size; total && job.request.host_name.empty())
    number = *total / job.rendezvous().nodes.max;
  if (std::vector<int>& slots = job.request.slots; !number) {
    number = count_ranks_for_xla(job, to_lower(asked), code);
    if (number && *number < std::ssize(slots)) slots.resize(static_cast<std::size_t>(*number));
  }
  if (number) job.ranks = static_cast<int>(*number);
  if (!number) count_ranks_by_device(job, to_lower(asked));
  if (!job.request.slots.empty()) job.ranks = static_cast<int>(job.request.slots.size());
}

// Most jobs name their framework or show in their first file that they use torch.distributed, and
// need no more read.
PythonSource read_telling_code(const Job& job) {
  const Environment environment = job.users_environment();
  const std::string word = to_lower(job.options().nproc_per_node);
  const bool counts_chips = (word == "auto" || word == "tpu") && count_tpu_processes({}) > 0;
  return read_own_code(job, environment, [&](const PythonSource& code) {
    return !counts_chips && (job.framework != Framework::kAuto || may_use_torch_distributed(code));
  });
}

void choose_framework(Job& job, const PythonSource& code) {
  if (job.framework == Framework::kAuto) job.framework = recognise_framework(code);
  if (job.kind == Job::Kind::kWorker && job.framework > Framework::kTorch) {
    throw InputError(
        strf("--framework {} is for a script or a program; the built-in worker uses PyTorch's own "
             "collectives",
             name_of(job.framework)));
  }
  if (job.framework == Framework::kHorovod &&
      value_of(job.users_environment(), "HOROVOD_ELASTIC") == "1") {
    throw InputError(
        "HOROVOD_ELASTIC is 1, but elastic Horovod is not served; unset it, and give "
        "--max-restarts or --nnodes MIN:MAX");
  }
}

/// Where no probe will see what the ranks' runtime makes of them.
void warn_of_unnamed_framework(Job& job, const PythonSource& code) {
  if (job.framework != Framework::kAuto || (job.ranks == 1 && job.rendezvous().nodes.max == 1))
    return;
  Framework likely = job.has_probe() ? Framework::kAuto : imported_framework(code);
  if (job.kind == Job::Kind::kProgram &&
      calls_mpi(find_program(job.request.target[0], job.machine.environment)))
    likely = Framework::kMpi;
  if (likely == Framework::kAuto) return;
  job.notes.push_back(strf(
      "WARNING: {0} seems to use {1}, which would make each rank a world of 1; if it does, give "
      "--framework {1}, and else --framework torch",
      in_quotes(job.request.target[0]), name_of(likely)));
}

/// The most that the launcher holds at once for one of its own ranks.
int descriptors_per_rank(const Job& job) {
  constexpr int kStreamsAndLogs = 4;
  constexpr int kChannels = 2;
  constexpr int kSnapshots = 6;  // slots, and the files that they are saved to
  constexpr int kCopies = 5;     // a third slot, and those of another node
  constexpr int kStandby = 10;
  // A plain program needs the most as it starts, when its own ends of the streams are still here.
  if (job.kind != Job::Kind::kWorker && !job.runs_python) {
    const LaunchOptions usual;
    return job.options().tee == usual.tee && job.options().redirects == usual.redirects ? 5 : 7;
  }
  return kStreamsAndLogs + kChannels + kSnapshots + (job.rendezvous().nodes.max > 1 ? kCopies : 0) +
         (job.keeps_standby() ? kStandby : 0);
}

/// The coordinator's, for the whole job: a link and an ssh for each node, and the store's clients.
std::int64_t descriptors_to_coordinate(const Job& job) {
  const Rendezvous& rendezvous = job.rendezvous();
  if (rendezvous.role == Rendezvous::Role::kMember) return 0;
  if (rendezvous.hosts.empty()) return std::int64_t{rendezvous.nodes.min} * (1 + job.ranks);
  const std::int64_t usual = config::parse_integer(job.options().nproc_per_node).value_or(1);
  std::int64_t count = 4 * std::ssize(rendezvous.spare_hosts);
  for (const Host& host : rendezvous.hosts)
    count += 4 + (host.slots.empty() ? usual : std::ssize(host.slots));
  return count;
}

// Running out later would start some of the ranks, and then lose the node.
void check_descriptors(const Job& job) {
  constexpr int kLaunchersOwn = 40;
  const std::int64_t own_ranks = job.rendezvous().hosts.empty() ? job.ranks : 0;
  const std::int64_t needed =
      kLaunchersOwn + (own_ranks * descriptors_per_rank(job)) + descriptors_to_coordinate(job);
  if (needed <= job.machine.spare_descriptors || job.options().dry_run) return;
  throw InputError(
      strf("the launcher on {} may need {} open files for this job, but its hard limit leaves {}; "
           "raise `ulimit -Hn`, or start fewer ranks",
           job.machine.host, needed, job.machine.spare_descriptors));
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
  if (!options.preload.empty() && job.kind != Job::Kind::kPython)
    throw InputError("--preload is for a Python script or module");
  if (const std::string obstacle = job.forks ? obstacle_to_forking(job) : ""; !obstacle.empty()) {
    job.forks = false;
    job.notes.push_back(cannot_fork_note(obstacle));
  }
}

std::vector<std::string> assign_devices(const Job& job) {
  const Environment environment = job.users_environment();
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
  Environment environment = job.users_environment();
  if (!job.devices.empty()) environment["CUDA_VISIBLE_DEVICES"] = join(job.devices, ",");
  if (options.numa_binding != NumaBinding::kNone)
    return plan_cpus(read_topology(gpus_of(job, environment)), options.numa_binding, job.ranks);
  // Beside a GPU, the cores to prefer are those of its NUMA node, which is --numa-binding's work.
  if (!job.is_tuned() || options.no_pinning || job.ranks == 1 || may_have_gpus(environment))
    return {};
  auto shares = share_cpus(read_topology(), job.ranks);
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

Rendezvous arrange_rendezvous(const LaunchOptions& options, const Environment& environment) {
  Rendezvous rendezvous = plan_rendezvous(options, environment, read_hosts(options));
  rendezvous.secret = choose_secret(options, environment, rendezvous);
  return rendezvous;
}

Job resolve(JobRequest request, Machine machine) {
  Job job{.request = std::move(request), .machine = std::move(machine)};
  const LaunchOptions& options = job.options();
  const Rendezvous& rendezvous = job.rendezvous();
  job.framework = options.framework;
  job.run_id = rendezvous.job_id.empty() ? random_id() : rendezvous.job_id;
  if (!rendezvous.hosts.empty()) {
    check_descriptors(job);
    return job;  // each host resolves the rest for itself
  }
  job.kind = classify(job.request, job.machine);
  if (job.kind == Job::Kind::kWorker) job.runner = find_worker(job.machine);
  if (job.kind == Job::Kind::kPython) job.runner = find_python(job.machine);
  job.runs_python = job.kind == Job::Kind::kProgram
                        ? is_python_or_a_script_for_it(
                              find_program(job.request.target[0], job.machine.environment))
                        : job.kind == Job::Kind::kPython;
  const PythonSource code = read_telling_code(job);
  choose_framework(job, code);
  count_ranks(job, code);
  if (rendezvous.nodes.max == 1 && options.stdin_rank >= job.ranks) {
    throw InputError(
        strf("--stdin-rank is {}, but the last rank is {}", *options.stdin_rank, job.ranks - 1));
  }
  warn_of_unnamed_framework(job, code);
  choose_start_method(job);
  check_descriptors(job);
  if (auto warning = check_mpi_binding(job.machine.environment, job.ranks))
    job.notes.push_back(std::move(*warning));
  job.devices = assign_devices(job);
  job.cpus = assign_cpus(job);
  return job;
}

}  // namespace dtrain::launch
