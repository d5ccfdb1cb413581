#include "launcher/process/keeper.h"

#include <sys/prctl.h>
#include <sys/wait.h>

#include <csignal>

#include "launcher/process/keeper_core.h"
#include "launcher/process/message_socket.h"
#include "launcher/process/process_tree.h"
#include "launcher/process/spawn.h"
#include "runtime/ipc/wire.h"
#include "runtime/rank/leftovers.h"

namespace dtrain::launch {
namespace {

/// Connects keeper::Core to the agent, the template, the children and the clock.
class Keeper {
 public:
  Keeper(asio::io_context& io, UniqueFd lifeline, std::optional<TemplateProcess> copy)
      : io_(io),
        copy_(std::move(copy)),
        child_signals_(io, {SIGCHLD}, [this](int) { act(); }),
        alarm_(io),
        agent_(io, std::move(lifeline),
               frames_of<keeper::Request>(std::bind_front(&Keeper::on_request, this)), [this] {
                 core_.on_agent_gone(Clock::now());
                 act();
               }) {}

 private:
  template <class Request>
  struct Pending {
    Request request;
    std::vector<UniqueFd> descriptors;
  };

  void on_request(const keeper::Request& request, std::vector<UniqueFd> descriptors) {
    if (const auto* const start = std::get_if<keeper::Start>(&request)) {
      unstarted_[start->local_rank] = {*start, std::move(descriptors)};
    } else if (const auto* const load = std::get_if<keeper::StartTemplate>(&request)) {
      unloaded_ = {*load, std::move(descriptors)};
    } else if (const auto* const standby = std::get_if<keeper::StartStandby>(&request)) {
      standby_ = {standby->start, std::move(descriptors)};
    } else if (std::holds_alternative<keeper::WatchLease>(request)) {
      const auto on_deadline = [this](keeper::Deadline deadline) { on_request(deadline, {}); };
      lease_.emplace(io_, std::move(descriptors.at(0)), frames_of<keeper::Deadline>(on_deadline),
                     [] {});
    }
    // A standby that has just died must not be taken for the rank.
    if (std::holds_alternative<keeper::Start>(request)) reap();
    core_.on_request(request, Clock::now());
    act();
  }

  void on_template_reply(const forking::Reply& reply) {
    if (const auto* const refused = std::get_if<forking::Refused>(&reply)) {
      core_.on_template_gone(refused->reason);
    } else if (const auto* const forked = std::get_if<forking::Forked>(&reply)) {
      if (forked->pid <= 1 || !core_.on_forked(forked->pid)) throw wire::MalformedMessage();
    } else {
      core_.on_template_ready();
    }
    act();
  }

  void act() {
    perform_actions();
    const bool has_children = reap();
    if (core_.is_ending()) {
      const std::vector<pid_t> children = children_of_the_attempt();
      // A loader's worker outlives a stop signal for its rank's sake, and these have lost theirs.
      for (const pid_t child : children) {
        if (!core_.is_rank(child) && is_loader_worker(child)) ::kill(child, SIGKILL);
      }
      core_.on_reaped(template_ || core_.has_standbys() ? !children.empty() : has_children);
    }
    perform_actions();
    alarm_.set(core_.deadline(), [this] {
      core_.on_tick(Clock::now());
      act();
    });
  }

  void perform_actions() {
    for (std::vector<keeper::Action> actions; !(actions = core_.take_actions()).empty();) {
      for (const keeper::Action& action : actions)
        std::visit([this](const auto& one) { this->perform(one); }, action);
    }
  }

  /// Returns whether any child is left.
  bool reap() {
    int status = 0;
    pid_t pid = 0;
    while ((pid = ::waitpid(-1, &status, WNOHANG | WUNTRACED | WCONTINUED | __WALL)) > 0) {
      if (WIFEXITED(status) || WIFSIGNALED(status)) remove_openmp_registration(pid);
      core_.on_child_status(pid, status);
    }
    return pid == 0;
  }

  std::vector<pid_t> children_of_the_attempt() const {
    std::vector<pid_t> children = children_of(::getpid());
    std::erase_if(children, [this](pid_t child) {
      return (template_ && child == template_pid_) || core_.is_standby(child);
    });
    return children;
  }

  // The agent sees the end of a rank's output only once our copies of its descriptors are closed.
  void perform(const keeper::Report& report) {
    if (const auto* const started = std::get_if<keeper::Started>(&report))
      unstarted_.erase(started->local_rank);
    if (const auto* const exited = std::get_if<keeper::Exited>(&report))
      unstarted_.erase(exited->local_rank);
    if (std::holds_alternative<keeper::Quiet>(report)) swept_.clear();
    agent_.send(report);
  }

  TemplateProcess spawn_template() {
    auto [start, descriptors] = std::exchange(unloaded_, {});
    if (copy_) return *std::exchange(copy_, std::nullopt);
    auto [ours, theirs] = make_socket_pair();
    descriptors.push_back(std::move(theirs));
    start.environment[forking::kSocketVariable] = std::to_string(forking::kSocketNumber);
    return {spawn({start.command, start.environment, descriptors, {}, start.ignored_signals}),
            std::move(ours)};
  }

  void perform(const keeper::LoadTemplate& /*load*/) {
    try {
      TemplateProcess process = spawn_template();
      template_pid_ = process.pid;
      template_.emplace(
          io_, std::move(process.socket),
          frames_of<forking::Reply>(std::bind_front(&Keeper::on_template_reply, this)), [this] {
            core_.on_template_gone("the template process ended");
            act();
          });
    } catch (const std::system_error& error) {
      core_.on_template_gone("it cannot start: " + error.code().message());
    }
  }

  void perform(const keeper::DropTemplate& /*drop*/) {
    if (template_ && is_unreaped_child(template_pid_)) kill_child(template_pid_);
    template_.reset();
  }

  static pid_t spawn_rank(const Pending<keeper::Start>& pending) {
    const auto& [start, descriptors] = pending;
    return spawn(
        {start.command, start.environment, descriptors, start.fork.cpus, start.ignored_signals});
  }

  void perform(const keeper::SpawnStandby& standby) {
    try {
      core_.on_standby_spawned(standby.local_rank, spawn_rank(std::exchange(standby_, {})));
    } catch (const std::system_error&) {
      return;  // the agent learns of it from the socket, which is now closed
    }
  }

  void perform(const keeper::Spawn& rank) {
    try {
      core_.on_spawned(rank.local_rank, spawn_rank(unstarted_.extract(rank.local_rank).mapped()));
    } catch (const std::system_error& error) {
      core_.on_not_spawned(rank.local_rank, error.code().value());
    }
  }

  // The template gets copies, because the rank must still be spawned if the template dies.
  void perform(const keeper::Fork& rank) {
    const auto& [start, descriptors] = unstarted_.at(rank.local_rank);
    std::vector<UniqueFd> copies;
    copies.reserve(descriptors.size());
    for (const UniqueFd& descriptor : descriptors) copies.push_back(duplicate(descriptor.get()));
    template_->send(start.fork, std::move(copies));
  }

  static void perform(const keeper::SendSignal& signal) { ::kill(signal.pid, signal.signal); }

  void perform(const keeper::OfferSignal& offer) {
    std::vector<pid_t> takers = handles_signal(offer.pid, offer.signal)
                                    ? std::vector{offer.pid}
                                    : outermost_pythons(offer.pid);
    std::erase_if(takers, [&](pid_t pid) { return !handles_signal(pid, offer.signal); });
    for (const pid_t pid : takers) ::kill(pid, offer.signal);
    if (!takers.empty()) core_.on_signal_taken(offer.pid, offer.signal);
  }

  // A stopped process acts on a signal only once it runs again.
  void ask_to_end(pid_t target, int signal) const {
    ::kill(target, signal);
    if (!core_.is_holding()) ::kill(target, SIGCONT);
  }

  void perform(const keeper::StopGroup& stop) { ask_to_end(-stop.leader, stop.signal); }

  // Groups come first, since a signal to one also reaches a child that is being forked.
  void perform(const keeper::SignalAll& all) {
    for (const pid_t child : children_of_the_attempt()) ::kill(-child, all.signal);
    for (const pid_t pid : with_descendants(children_of_the_attempt())) ::kill(pid, all.signal);
  }

  void perform(const keeper::Sweep& sweep) {
    keeper::Leftovers leftovers{sweep.attempt};
    std::vector<pid_t> idle = children_of_the_attempt();
    std::erase_if(idle, [&](pid_t child) { return sweep.writers.contains(child); });
    for (const pid_t pid : with_descendants(idle)) {
      const auto status = status_of(pid);
      if (!status || status->state == 'Z' || sweep.spared.contains(status->group) ||
          is_loader_worker(pid) || !swept_.insert(pid).second)
        continue;
      ask_to_end(pid, SIGTERM);
      leftovers.names.push_back(status->name);
    }
    if (!leftovers.names.empty()) perform(keeper::Report(leftovers));
  }

  void perform(const keeper::LookForWrites& look) {
    core_.on_looked(writes_.look(look.ranks.empty() ? children_of_the_attempt() : look.ranks),
                    Clock::now());
  }

  static void perform(const keeper::KillChild& kill) { kill_child(kill.pid); }

  void perform(const keeper::KillChildren& /*kill*/) {
    for (const pid_t child : children_of_the_attempt()) kill_child(child);
  }

  void perform(const keeper::Exit& /*exit*/) { io_.stop(); }

  asio::io_context& io_;
  keeper::Core core_;
  std::optional<TemplateProcess> copy_;
  SignalWatcher child_signals_;
  Alarm alarm_;
  MessageSocket agent_;
  std::optional<MessageSocket> lease_;
  std::optional<MessageSocket> template_;
  pid_t template_pid_ = 0;
  Pending<keeper::StartTemplate> unloaded_;
  Pending<keeper::Start> standby_;
  std::map<int, Pending<keeper::Start>> unstarted_;  // by local rank
  WriteWatch writes_;
  std::set<pid_t> swept_;
};

}  // namespace

void run_keeper(UniqueFd lifeline, std::optional<TemplateProcess> copy) {
  ::prctl(PR_SET_CHILD_SUBREAPER, 1);
  raise_descriptor_limit();
  asio::io_context io(1);
  const Keeper keeper(io, std::move(lifeline), std::move(copy));
  io.run();
}

}  // namespace dtrain::launch
