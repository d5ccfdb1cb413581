#include "launcher/job/run_job.h"

#include <sys/prctl.h>
#include <unistd.h>

#include <algorithm>

#include "dtrain/error.h"
#include "dtrain/text.h"
#include "launcher/job/launcher.h"
#include "launcher/job/run_record.h"
#include "launcher/output/terminal_mode.h"
#include "launcher/plan/rank_plan.h"
#include "launcher/plan/resolve.h"
#include "launcher/remote/host_starter.h"
#include "runtime/ipc/addresses.h"

namespace dtrain::launch {
namespace {

Job check_host(const AgentSpec& spec) {
  std::vector<std::string> problems;
  if (::chdir(spec.working_directory.c_str()) != 0) {
    problems.push_back(
        strf("it has no working directory {}", in_quotes(spec.working_directory.native())));
  }
  std::error_code ignored;
  if (const fs::path& data = spec.request.data_path; !data.empty() && !fs::exists(data, ignored)) {
    problems.push_back(strf("it has no data path {}", in_quotes(data.native())));
  }
  std::optional<std::string> note;
  try {
    note = check_hosts_directory(spec.run, spec.request);
  } catch (const InputError& error) {
    problems.emplace_back(error.what());
  }
  Machine machine = Machine::detect();
  machine.host = spec.request.host_name;
  for (const auto& [name, value] : spec.variables) machine.environment[name] = value;
  Job job;
  try {
    job = resolve(spec.request, machine);
    const std::string program =
        job.kind == Job::Kind::kProgram ? job.request.target[0] : job.runner.native();
    if (::access(find_program(program, machine.environment).c_str(), X_OK) != 0) {
      problems.push_back(strf("it has no program {}", in_quotes(program)));
    }
  } catch (const std::runtime_error& error) {
    problems.emplace_back(error.what());
  }
  if (!problems.empty()) throw InputError(join(problems, "\n"));
  if (note) job.notes.push_back(*note);
  return job;
}

std::string describe_node(Job job, const Placement& placement, StoreRoute route) {
  job.paths = preview_paths(job);
  route.rank_zero.address = route.address;
  std::string text;
  for (int rank = 0; rank < job.ranks; ++rank)
    text += describe(plan_rank(job, placement, route, rank));
  return text;
}

std::string describe_hosts(const Job& job) {
  std::vector<Job> nodes;
  Placement placement{.node_count = static_cast<int>(job.rendezvous().hosts.size()),
                      .world_size = 0};
  for (int node = 0; node < placement.node_count; ++node) {
    JobRequest request = request_for_host(job.request, node);
    Machine machine = job.machine;
    machine.host = request.host_name;
    placement.world_size += placement.uneven_ranks.emplace_back(
        nodes.emplace_back(resolve(std::move(request), std::move(machine))).ranks);
  }
  std::string text =
      "# No host was asked, so their programs, cores and devices are taken to be like this "
      "machine's.\n";
  for (const Host& host : job.rendezvous().hosts) {
    Job& node = nodes[static_cast<std::size_t>(placement.node_rank)];
    node.run_id = job.run_id;
    std::vector<std::string> words;
    std::ranges::transform(agent_command(job, host), std::back_inserter(words), shell_quote);
    text += strf("# host {}: {}\n", host.name, printable(join(words, " ")));
    text += describe_node(node, placement,
                          {job.rendezvous().host.empty() ? job.machine.host : job.rendezvous().host,
                           job.rendezvous().port});
    placement.node_rank += 1;
    placement.first_rank += node.ranks;
  }
  return text;
}

}  // namespace

Verdict run_job(Job job, const std::function<void()>& rank_main) {
  if (!job.rendezvous().hosts.empty()) {
    raise_descriptor_limit();
    return take_part(nullptr, std::move(job));
  }
  const TerminalModeGuard terminal_mode;
  // To clean up even if the keeper is killed. A user's own program must not get others' orphans.
  if (!rank_main) ::prctl(PR_SET_CHILD_SUBREAPER, 1);
  const KeeperProcess keeper(job.forks ? rank_main : nullptr);
  raise_descriptor_limit();
  return take_part(&keeper, std::move(job));
}

Verdict run_ssh_agent(const AgentSpec& spec) {
  Job job = check_host(spec);
  ::prctl(PR_SET_CHILD_SUBREAPER, 1);
  const KeeperProcess keeper;
  raise_descriptor_limit();
  return take_part(&keeper, std::move(job), &spec);
}

std::string describe_job(Job job) {
  const Rendezvous rendezvous = job.rendezvous();
  const std::string note =
      rendezvous.port == 0 ? "# MASTER_PORT=0 stands for the free port that the store will take.\n"
                           : "";
  if (!rendezvous.hosts.empty()) return note + describe_hosts(job);
  const int count = rendezvous.nodes.max;
  const int place = rendezvous.node_rank.value_or(0);
  const Placement placement{.node_rank = place,
                            .node_count = count,
                            .first_rank = place * job.ranks,
                            .world_size = count * job.ranks};
  return (count > 1 ? strf("# This takes all {} nodes to join, each with as many ranks.\n", count)
                    : note) +
         describe_node(std::move(job), placement,
                       {rendezvous.host, rendezvous.port, count == 1 ? "lo" : ""});
}

}  // namespace dtrain::launch
