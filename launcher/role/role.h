#pragma once

#include "launcher/role/election.h"
#include "launcher/role/member.h"

namespace dtrain::launch::role {

// What a node's role asks its driver to do, beside member::Say and member::End.

/// Becomes a member there. Any earlier connection is given up.
struct Dial {
  std::vector<std::string> hosts;  ///< Empty for the address that the user gave.
  std::uint16_t port = 0;
  Duration patience{};
  std::optional<protocol::Handover> handover;
};

/// Gives up the connection or the office, and kills the ranks. `on_cleared` follows.
struct Clear {};

/// Becomes the coordinator.
struct Lead {
  std::optional<protocol::Handover> handover;
};

// These two are for the election.
struct Seek {
  std::string instance;
};
struct Settle {};

using Action = std::variant<Dial, Clear, Lead, Seek, Settle, member::Say, member::End>;

/// Gives a node its role, and the next one when its coordinator is lost.
///
///   seeking <-> dialling -> following -> clearing -> seeking
///   seeking, dialling or clearing -> leading -> clearing
///
/// It does no I/O and reads no clock. Its driver tells it what happened, carries out
/// `take_actions()`, and calls `on_tick` at `deadline()`.
class Core {
 public:
  enum class Phase { kSeeking, kDialling, kFollowing, kClearing, kLeading, kEnded };

  struct Options {
    std::string host;
    Duration join_timeout{};
    bool has_election = false;
  };

  explicit Core(Options options) : options_(std::move(options)) {}

  /// Without an election, the user's options say which node leads first, and where the others call.
  void begin_to_lead() { phase_ = Phase::kLeading; }
  void begin_to_follow(Dial dial, Time now);

  void on_joined();
  void on_orphaned(const member::Orphaned& orphaned, Time now);
  void on_cleared(Time now);
  void on_election(const ElectionNews& news, Time now);
  /// `handover` is empty if the job cannot go on without this coordinator, or has not begun.
  void on_deposed(const std::string& reason, std::optional<protocol::Handover> handover,
                  bool has_begun, Time now);

  void fail(const std::string& why, int exit_code);
  void end(const Verdict& verdict);

  void on_tick(Time now);
  Time deadline() const { return std::min(retry_at_, give_up_at_); }
  std::vector<Action> take_actions() { return std::exchange(actions_, {}); }
  Phase phase() const { return phase_; }

 private:
  void handle(const Notice& notice, Time now);
  void handle(const Elected& elected, Time now);
  void handle(const Deposed& deposed, Time now);
  void handle(const JobEnded& ended, Time now);
  void handle(const EtcdProblem& problem, Time now);

  bool is_waiting() const { return phase_ <= Phase::kDialling; }
  void enter(Phase phase);
  void seek(Time now);
  void dial(Time now);
  void lose_coordinator(const std::string& why, std::optional<protocol::Handover> handover,
                        Time now);
  std::optional<protocol::Handover> handover(Time now) const;
  void say(std::string text) { actions_.emplace_back(member::Say{std::move(text)}); }

  Options options_;
  std::vector<Action> actions_;
  Phase phase_ = Phase::kSeeking;
  std::optional<protocol::Handover> handover_;
  Time lost_at_;
  Notice leader_;
  bool is_elected_ = false;  // while it clears
  std::string problem_;
  Time tell_at_;
  Time retry_at_ = kNever;
  Time give_up_at_ = kNever;
};

/// What a member writes as the id in a run directory of its own.
inline const std::string& run_id_of(const protocol::JobNews& job) {
  return job.run.id.empty() ? job.instance : job.run.id;
}

}  // namespace dtrain::launch::role
