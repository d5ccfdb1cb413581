#pragma once

#include <functional>
#include <map>
#include <memory>
#include <set>

#include "launcher/agent/probe_messages.h"
#include "launcher/output/rank_output.h"
#include "launcher/process/keeper_messages.h"
#include "launcher/process/message_socket.h"

namespace dtrain::launch {

/// A rank as the keeper is to start it.
struct PlannedRank {
  RankPlan plan;
  keeper::Start start;
};

/// Keeps, for each of a node's ranks, the next attempt's process, which has repeated the running
/// rank's imports. The notes of those are the probe's, and are passed on unread.
class Standbys {
 public:
  struct Callbacks {
    std::function<PlannedRank(int local_rank)> plan_next;
    std::function<bool(int local_rank)> has_stepped;
    std::function<void(const keeper::Request&, std::vector<UniqueFd>)> tell_keeper;
    std::function<void(int local_rank, int pid, std::int64_t bytes)> on_ready;
    /// Tells of the first rank's imports, as far as they depend on nothing that its program did.
    std::function<void(const std::vector<std::string>& modules, std::int64_t bytes)> on_imports;
  };

  Standbys(asio::io_context& io, Console& console, Callbacks callbacks);
  ~Standbys();

  /// Returns the streams of the rank's standby, if it has one that differs from `start` in nothing
  /// but variables. The keeper then takes that for the rank. Any other is ended.
  std::optional<StreamEnds> promote(const PlannedRank& rank);

  /// Lets the promoted standby begin, once the keeper counts it as a rank.
  void on_started(int local_rank);

  /// On a spare, which has no running ranks to learn from.
  void stand_by(int ranks, const std::vector<std::string>& modules, std::int64_t bytes);

  void begin_attempt(bool may_restart);
  /// No standby is started or fed from now on.
  void end_attempt() { is_wanted_ = is_noting_ = false; }
  /// A restart has become possible during the attempt.
  void expect_restart();

  void on_import(int local_rank, int pid, const probe::Import& import);

  /// Nothing unless the rank has a standby that is ready.
  std::optional<std::int64_t> memory_of(int local_rank) const;

 private:
  struct Process;

  struct Imports {
    std::vector<std::string> notes;
    std::vector<std::string> modules;
    std::int64_t bytes = 0;  // the rank's own memory when it had made them
    bool is_importing = false;
    Time last_at;
    bool is_given_up = false;
  };

  void review();
  void start(int local_rank);
  void feed(int local_rank);
  void on_reply(int local_rank, int pid, const std::string& problem);
  void drop(int local_rank);
  void give_up(int local_rank, const std::string& reason);
  void say_once(const std::string& message);

  asio::io_context& io_;
  Console& console_;
  Callbacks callbacks_;
  bool is_noting_ = false;
  bool is_wanted_ = false;
  std::map<int, Imports> imports_;  // of the running attempt, by local rank
  std::map<int, std::unique_ptr<Process>> waiting_;
  std::map<int, std::unique_ptr<Process>> promoted_;
  std::size_t modules_told_ = 0;
  std::set<std::string> said_;
  Alarm alarm_;
};

}  // namespace dtrain::launch
