#include "launcher/plan/rank_plan.h"

#include <algorithm>

#include "dtrain/run_directory.h"
#include "dtrain/text.h"
#include "rendezvous/error_file.h"

namespace dtrain::launch {
namespace {

std::vector<std::string> plan_command(const Job& job, int local_rank) {
  if (job.kind == Job::Kind::kWorker) return {job.runner, RunDirectory(job.paths.run_dir).config()};
  std::vector<std::string> command;
  if (job.kind == Job::Kind::kPython) command = {job.runner, "-u"};
  if (job.options().module) command.emplace_back("-m");
  for (const std::string& word : job.request.target) {
    command.push_back(replace_all(word, "${local_rank}", std::to_string(local_rank)));
  }
  return command;
}

/// Variables that apply only where the user has not set them.
Environment plan_defaults(const Job& job, const StoreRoute& store) {
  Environment defaults{{"TORCH_NCCL_ASYNC_ERROR_HANDLING", "1"}};
  if (job.kind == Job::Kind::kWorker) {
    // The same on every rank: all wait for the slowest, so spare cores would buy nothing.
    defaults["OMP_NUM_THREADS"] = std::to_string(std::max(job.machine.cores / job.ranks, 1));
  } else if (job.ranks > 1) {
    defaults["OMP_NUM_THREADS"] = "1";
  }
  if (!store.interface.empty()) defaults["GLOO_SOCKET_IFNAME"] = store.interface;
  std::erase_if(defaults,
                [&](const auto& entry) { return job.machine.environment.contains(entry.first); });
  return defaults;
}

}  // namespace

RankPlan plan_rank(const Job& job, const Placement& placement, const StoreRoute& store,
                   int local_rank) {
  const LaunchOptions& options = job.options();
  const RankEnvironment place{.rank = placement.first_rank + local_rank,
                              .world_size = placement.world_size,
                              .local_rank = local_rank,
                              .local_world_size = job.ranks,
                              .node_rank = placement.node_rank,
                              .node_count = placement.node_count,
                              .attempt = placement.attempt,
                              .master_addr = store.address,
                              .master_port = store.port,
                              .launcher_hosts_store = true};
  RankPlan plan{.rank = place.rank,
                .command = plan_command(job, local_rank),
                .variables = place.to_variables(),
                .log_dir = job.paths.logs / strf("attempt_{}", placement.attempt) /
                           std::to_string(place.rank),
                .label = job.kind == Job::Kind::kWorker && place.rank == 0
                             ? ""
                             : strf("[default{}]:", local_rank)};

  // Inserting keeps what is there: the contract beats --env, which beats the defaults.
  plan.variables.insert({{"ROLE_NAME", "default"},
                         {"TORCHELASTIC_MAX_RESTARTS", std::to_string(options.max_restarts)},
                         {"TORCHELASTIC_RUN_ID", job.run_id},
                         {"TORCHELASTIC_SIGNALS_TO_HANDLE", "SIGTERM,SIGINT,SIGHUP,SIGQUIT"},
                         {kErrorFileVariable, plan.error_file()}});
  if (!job.paths.is_temporary) plan.variables[kRunDirVariable] = job.paths.run_dir;
  plan.variables.insert(options.env.begin(), options.env.end());
  plan.variables.merge(plan_defaults(job, store));
  return plan;
}

std::string describe(const RankPlan& plan) {
  std::string text = strf("# rank {}\n", plan.rank);
  for (const auto& [name, value] : plan.variables) {
    text += strf("{}={} \\\n", shell_quote(name), shell_quote(value));
  }
  std::vector<std::string> words;
  std::ranges::transform(plan.command, std::back_inserter(words), shell_quote);
  return text + join(words, " ") + '\n';
}

}  // namespace dtrain::launch
