#include "launcher/agent/agent.h"

#include <cstring>
#include <set>

#include "dtrain/text.h"
#include "launcher/plan/resolve.h"
#include "rendezvous/wire.h"

namespace dtrain::launch {

Agent::Agent(asio::io_context& io, const KeeperProcess& keeper, Console& console, const Job& job,
             StoreRoute store, Callbacks callbacks)
    : io_(io),
      console_(console),
      job_(job),
      store_(std::move(store)),
      callbacks_(std::move(callbacks)),
      keeper_(
          io, keeper.connect(),
          [this](std::string_view message, const std::vector<UniqueFd>&) {
            std::visit(
                [this](const auto& report) {
                  if (report.attempt == placement_.attempt && !ranks_.empty()) handle(report);
                },
                wire::decode<keeper::Report>(message));
          },
          [this] {
            release_ranks();
            callbacks_.on_broken("its keeper process was killed");
          }) {}

void Agent::execute(const NodeCommand& command) {
  std::visit([this](const auto& message) { handle(message); }, command);
}

void Agent::handle(const StartRanks& start) {
  release_ranks();
  placement_ = start.placement;
  try {
    for (int local_rank = 0; local_rank < job_.ranks; ++local_rank) start_rank(local_rank);
  } catch (const std::system_error& error) {
    tell_keeper(keeper::Kill{placement_.attempt});
    callbacks_.on_broken(
        strf("it cannot start {}: {}", count_of(job_.ranks, "rank"), error.what()));
  }
}

void Agent::start_rank(int local_rank) {
  LocalRank& rank = *ranks_.emplace_back(std::make_unique<LocalRank>(
      io_, console_, job_, plan_rank(job_, placement_, store_, local_rank),
      placement_.world_size == 1));
  Environment environment = rank.plan().variables;
  environment.insert(job_.machine.environment.begin(), job_.machine.environment.end());
  tell_keeper(
      keeper::Start{placement_.attempt, local_rank, rank.plan().command, std::move(environment)},
      rank.take_descriptors());
}

void Agent::handle(const StopRanks& stop) { tell_keeper(keeper::Stop{stop.attempt, stop.signal}); }

void Agent::handle(const KillRanks& kill) { tell_keeper(keeper::Kill{kill.attempt}); }

void Agent::handle(const keeper::Started& started) {
  const RankPlan& plan = rank_at(started.local_rank).plan();
  callbacks_.on_report(RankStarted{started.attempt, plan.rank, started.pid, plan.log_dir});
}

void Agent::handle(const keeper::NotStarted& failed) {
  const RankPlan& plan = rank_at(failed.local_rank).plan();
  const RankEnd end{
      .exit_code = failed.error == ENOENT ? kExitNotFound : kExitCannotExecute,
      .start_error = strf("{}: {}", in_quotes(plan.command[0]), std::strerror(failed.error))};
  callbacks_.on_report(RankEnded{failed.attempt, plan.rank, end});
}

void Agent::handle(const keeper::Exited& exited) {
  LocalRank& rank = rank_at(exited.local_rank);
  callbacks_.on_report(
      RankEnded{exited.attempt, rank.plan().rank, rank.collect_evidence(exited.wait_status)});
}

void Agent::handle(const keeper::Leftovers& leftovers) {
  const std::set<std::string> names(leftovers.names.begin(), leftovers.names.end());
  console_.say(strf("ending {} that the ranks left behind on {}: {}",
                    count_of(std::ssize(leftovers.names), "process"), printable(job_.machine.host),
                    in_quotes(join({names.begin(), names.end()}, ", "))));
}

void Agent::handle(const keeper::Quiet& quiet) {
  release_ranks();
  callbacks_.on_report(NodeQuiet{quiet.attempt});
}

void Agent::tell_keeper(const keeper::Request& request, std::vector<UniqueFd> descriptors) {
  keeper_.send(wire::encode(request), std::move(descriptors));
}

}  // namespace dtrain::launch
