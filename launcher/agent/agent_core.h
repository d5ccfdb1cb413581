#pragma once

#include <set>
#include <utility>

#include "launcher/clock.h"
#include "launcher/process/keeper_messages.h"
#include "launcher/supervisor/messages.h"
#include "runtime/rank/progress.h"

namespace dtrain::launch::agent {

// What the agent's core asks its driver to do.

/// Opens the ranks' logs and streams, and has the keeper start them.
struct Launch {
  StartRanks start;
  bool with_template = false;
};

/// Loads what a spare's ranks will need.
struct WarmUp {
  StandBy stand_by;
  bool with_template = false;
};

/// Tells the ranks, through their shared memory, what the next signal means.
struct OrderStop {
  StopOrder order = StopOrder::kNone;
};

/// Reports a rank's end, with the evidence that it has left.
struct ReportExit {
  int local_rank = 0;
  int wait_status = 0;
  bool may_be_for_memory = false;  ///< We have not sent SIGKILL ourselves.
};

/// Asks the ranks' probes, and calls `on_asked`.
struct AskProbes {
  Depth depth = Depth::kCollectives;
};
/// Has the probes that have not answered write their stacks from a signal handler.
struct ForceStacks {};
/// Calls `on_answers_measured`.
struct MeasureAnswers {};
struct ReportProgress {
  Depth depth = Depth::kProgress;
};

struct ReleaseTemplate {};
/// Passes on what the ranks last wrote and said, and stops listening to them.
struct ReleaseRanks {};

struct Say {
  std::string text;
};

using Action = std::variant<Launch, keeper::Request, SnapshotCommand, OrderStop, NodeReport,
                            ReportExit, AskProbes, ForceStacks, MeasureAnswers, ReportProgress,
                            ProfileRanks, ReleaseTemplate, ReleaseRanks, Say, runtime::CopyCommand,
                            WarmUp, ExpectRestart, OutsideAddress>;

/// The agent's decisions: it turns the supervisor's commands into the keeper's, and the keeper's
/// reports into the supervisor's.
///
/// It does no I/O and reads no clock. Its driver tells it what happened, carries out
/// `take_actions()`, and calls `on_tick` at `deadline()`.
class Core {
 public:
  struct Options {
    bool forks = false;
    std::string host;
    std::string program;  ///< For messages.
  };

  explicit Core(Options options) : options_(std::move(options)), needs_template_(options_.forks) {}

  void on_command(const NodeCommand& command);
  void on_report(const keeper::Report& report);

  void on_asked(bool has_probes, Time now);
  /// `bytes` is how much of stacks has been written. A rank that has ended counts as having
  /// answered.
  void on_answers_measured(std::size_t bytes, bool all_have_answered, Time now);

  /// The driver no longer has the ranks, so reports about them are dropped.
  void forget_ranks();

  void on_tick(Time now);
  Time deadline() const { return measure_at_; }
  std::vector<Action> take_actions() { return std::exchange(actions_, {}); }

  /// A rank takes SIGTERM as a notice to save together, as JAX's preemption service does. After a
  /// failure it cannot, so asking it to stop would only waste the shutdown timeout.
  void on_sigterm_swallowed() { swallows_sigterm_ = true; }

  void on_lingering(int local_rank, bool does);

  const Placement& placement() const { return placement_; }
  bool has_ranks() const { return has_ranks_; }

 private:
  void handle(const StartRanks& start);
  void handle(const SignalRanks& signal);
  void handle(const InspectRanks& inspect);
  void handle(const StopRanks& stop);
  void handle(const KillRanks& kill);
  /// The other commands need no decision.
  void handle(const std::convertible_to<Action> auto& command) { actions_.emplace_back(command); }
  void handle(const StandBy& stand_by);

  void handle(const keeper::Started& started);
  void handle(const keeper::NotStarted& failed);
  void handle(const keeper::Exited& exited);
  void handle(const keeper::Paused& paused);
  void handle(const keeper::SignalHeld& held);
  void handle(const keeper::TemplateGone& gone);
  void handle(const keeper::Leftovers& leftovers);
  void handle(const keeper::StillWriting& writing);
  void handle(const keeper::Quiet& quiet);

  void mention_templates_end();
  void report_answers();
  void report(NodeReport message) { actions_.emplace_back(std::move(message)); }
  template <class Request>
  void request(const Request& message) {
    actions_.emplace_back(std::in_place_type<keeper::Request>, message);
  }

  Options options_;
  std::vector<Action> actions_;
  Placement placement_;
  bool needs_template_;
  std::string templates_end_;        // that has yet to be told
  bool has_been_inspected_ = false;  // since then
  bool has_ranks_ = false;
  bool swallows_sigterm_ = false;
  bool has_killed_ = false;
  std::set<int> lingering_;

  Depth asked_ = Depth::kProgress;  // unless answers are awaited
  std::size_t stack_bytes_ = 0;
  Time measure_at_ = kNever;
  Time force_at_ = kNever;
  Time answers_due_at_;
};

}  // namespace dtrain::launch::agent
