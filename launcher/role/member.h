#pragma once

#include <deque>
#include <utility>

#include "launcher/network/protocol.h"
#include "launcher/supervisor/interrupt.h"
#include "launcher/supervisor/lease.h"

namespace dtrain::launch::member {

// What a member's core asks its driver to do, beside sending a message or executing a command.

/// Sets up the run directory and the agent, and calls `on_broken` if that fails.
struct Join {
  protocol::Welcome welcome;
};

/// The ranks are to stand still at this time, unless a later one is heard of.
struct RunUntil {
  Time deadline;
  int first_attempt = 0;
  LeaseTerms terms;
};

/// Passes on the ranks' last output, so that the verdict comes after it.
struct ReleaseOutput {};

struct Say {
  std::string text;
};

/// One of these two is the last action.
struct End {
  Verdict verdict;
};
/// The job goes on without this coordinator, so the node is to kill its ranks and find the next.
struct Orphaned {
  std::string why;
  std::optional<protocol::Handover> handover;  ///< Unless it was never welcomed.
  bool was_refused = false;
};

/// The verdict of a node that leaves a job which it cannot take part in.
Verdict failed_node(const std::string& host, const std::string& why, int exit_code);

using Action = std::variant<protocol::ToCoordinator, NodeCommand, CarryFile, Join, RunUntil,
                            ReleaseOutput, Say, End, Orphaned>;

/// The decisions of a node that is not the coordinator: when it may run ranks, and when it leaves.
///
/// It does no I/O and reads no clock. Its driver tells it what happened, carries out
/// `take_actions()`, and calls `on_tick` at `deadline()`.
class Core {
 public:
  struct Options {
    protocol::Hello hello;
    std::string coordinator;   ///< As messages call it.
    Duration patience{};       ///< For the answer to its hello.
    bool tries_again = false;  ///< If it cannot get through to this coordinator.
    Time began_at;             ///< When the times in the hello's handover were true.
  };

  explicit Core(Options options) : options_(std::move(options)) {}

  void on_connected(const std::string& ranks_address, Time now);
  /// Returns false if the protocol does not allow the message now.
  bool on_message(const protocol::ToAgent& message, Time now);
  /// `is_final` says that the two ends disagree, rather than that the connection failed.
  void on_closed(const std::string& reason, bool is_final, Time now);

  void on_report(const NodeReport& report);
  void on_broken(const std::string& reason, int exit_code, Time now);
  void on_interrupt(int signal, Time now);

  void on_tick(Time now);
  Time deadline() const;
  std::vector<Action> take_actions() { return std::exchange(actions_, {}); }

  const std::string& coordinator() const { return options_.coordinator; }

 private:
  void handle(const protocol::Welcome& welcome, Time now);
  void handle(const protocol::Refusal& refusal, Time now);
  void handle(const protocol::Pong& pong, Time now);
  void handle(const NodeCommand& command, Time now);
  void handle(const protocol::Notice& notice, Time now);
  void handle(const protocol::Farewell& farewell, Time now);
  void handle(const protocol::JobNews& news, Time now);
  void handle(const protocol::JournalUpdate& update, Time now);
  void handle(const CarryFile& order, Time /*now*/) { actions_.emplace_back(order); }

  void obey_commands(Time now);
  void lose_coordinator(const std::string& reason, bool saw_it_end, Time now);
  void fail_to_join(const std::string& why, bool is_final);

  void send(protocol::ToCoordinator message) { actions_.emplace_back(std::move(message)); }
  void say(std::string text) { actions_.emplace_back(Say{std::move(text)}); }
  void give_up(const std::string& why, int exit_code);
  void end(const Verdict& verdict);

  Options options_;
  std::vector<Action> actions_;
  std::optional<protocol::Welcome> welcome_;  // with the latest news
  Time news_at_;
  protocol::Journal journal_;
  std::optional<int> place_;

  LeaseTerms terms_;
  std::optional<Silence> silence_;  // once it is connected
  Time heard_at_;
  Time asked_at_;  // for the last answer, which may have been long on its way
  std::int64_t echo_ = 0;
  Time lease_ends_at_ = Time::min();
  int first_attempt_ = 0;
  std::deque<NodeCommand> waiting_commands_;
  Time ping_at_ = kNever;
  std::optional<Interrupt> interrupt_;
  bool has_ended_ = false;
};

}  // namespace dtrain::launch::member
