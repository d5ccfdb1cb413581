#include "launcher/supervisor/attempt.h"

#include <csignal>

#include "dtrain/text.h"

namespace dtrain::launch {

Attempt::Attempt(int number, std::vector<Node> nodes, const Timeouts& timeouts, Actions& actions)
    : number_(number), nodes_(std::move(nodes)), timeouts_(timeouts), actions_(actions) {
  for (const Node& node : nodes_)
    ranks_.insert(ranks_.end(), static_cast<std::size_t>(node.ranks), {.host = node.host});
  actions_.emplace_back(Record{"attempt_started", number_, {{"world_size", world_size()}}});
  Placement placement{.attempt = number_,
                      .node_count = static_cast<int>(nodes_.size()),
                      .world_size = world_size()};
  for (const Node& node : nodes_) {
    busy_nodes_.insert(node.id);
    actions_.emplace_back(Command{node.id, StartRanks{placement}});
    placement.node_rank += 1;
    placement.first_rank += node.ranks;
  }
}

void Attempt::on_report(NodeId node, const NodeReport& report, Time now) {
  std::visit(
      [&](const auto& message) {
        if (message.attempt == number_ && busy_nodes_.contains(node) && !is_over())
          handle(node, message, now);
      },
      report);
}

void Attempt::handle(NodeId /*node*/, const RankStarted& started, Time /*now*/) {
  RankHistory& rank = history(started.rank);
  rank.pid = started.pid;
  rank.log_dir = started.log_dir;
  actions_.emplace_back(Record{
      "worker_started", number_, {{"rank", started.rank}, {"pid", rank.pid}, {"host", rank.host}}});
}

void Attempt::handle(NodeId /*node*/, const RankEnded& ended, Time now) {
  RankHistory& rank = history(ended.rank);
  rank.end = ended.end;
  rank.end_order = ++ended_;
  rank.was_asked_to_stop = phase_ >= Phase::kStopping;
  if (!ended.end.succeeded()) rank.diagnosis = diagnose(ended.end);
  actions_.emplace_back(Record{"worker_exited",
                               number_,
                               {{"rank", ended.rank},
                                {"pid", rank.pid},
                                {"host", rank.host},
                                {"exit_code", ended.end.status()}}});
  if (rank.was_asked_to_stop) return;
  if (rank.diagnosis) return fail(now);
  succeeded_ = ended_ == world_size();
  if (succeeded_) stop(SIGTERM, now);
}

void Attempt::handle(NodeId node, const NodeQuiet& /*quiet*/, Time /*now*/) {
  busy_nodes_.erase(node);
  if (busy_nodes_.empty()) enter(Phase::kOver, kNever);
}

void Attempt::on_node_lost(NodeId node, const std::string& reason, Time now) {
  if (busy_nodes_.erase(node) == 0 || is_over()) return;
  if (phase_ < Phase::kStopping) {
    int first_rank = 0;
    for (auto other = nodes_.begin(); other->id != node; ++other) first_rank += other->ranks;
    lost_node_ = history(first_rank).as_failure(first_rank);
    lost_node_->kind = FailureKind::kNodeLost;
    lost_node_->how = "was lost with its node: " + reason;
    lost_node_->permanent = true;
    fail(now);
  }
  if (busy_nodes_.empty()) enter(Phase::kOver, kNever);
}

void Attempt::on_tick(Time now) {
  if (now < deadline_) return;
  const std::vector<int> living = living_ranks();
  const std::string who =
      living.empty() ? "processes that the ranks left behind" : describe_ranks(living);
  if (phase_ == Phase::kStopping) {
    actions_.emplace_back(Say{strf("{} did not end within {}; sending SIGKILL", who,
                                   format_seconds(to_seconds(timeouts_.grace)))});
    kill(now);
  } else if (phase_ == Phase::kKilling) {
    actions_.emplace_back(Say{strf(
        "{} survived SIGKILL, probably stuck in a driver or a file system; not waiting any longer",
        who)});
    enter(Phase::kOver, kNever);
  }
}

void Attempt::fail(Time now) {
  failed_ = true;
  stop(SIGTERM, now);
}

void Attempt::stop(int signal, Time now) {
  if (phase_ >= Phase::kStopping) return;
  tell_nodes(StopRanks{number_, signal});
  enter(Phase::kStopping, now + timeouts_.grace);
}

void Attempt::kill(Time now) {
  if (phase_ >= Phase::kKilling) return;
  tell_nodes(KillRanks{number_});
  enter(Phase::kKilling, now + timeouts_.kill);
}

std::optional<Failure> Attempt::failure() const {
  if (lost_node_ || !failed_) return lost_node_;
  return assign_blame(ranks_);
}

void Attempt::enter(Phase phase, Time deadline) {
  phase_ = phase;
  deadline_ = deadline;
}

void Attempt::tell_nodes(const NodeCommand& command) {
  for (const NodeId node : busy_nodes_) actions_.emplace_back(Command{node, command});
}

std::vector<int> Attempt::living_ranks() const {
  std::vector<int> living;
  for (std::size_t rank = 0; rank < ranks_.size(); ++rank) {
    if (!ranks_[rank].end) living.push_back(static_cast<int>(rank));
  }
  return living;
}

}  // namespace dtrain::launch
