#pragma once

#include <memory>
#include <string>
#include <vector>

#include "launcher/output/console.h"
#include "launcher/output/filtered_log.h"
#include "launcher/output/rank_stream.h"
#include "launcher/plan/rank_plan.h"

namespace dtrain::launch {

/// What the ranks of one attempt write to besides their own logs.
struct OutputTargets {
  Console& console;
  std::optional<std::uint64_t> log_limit;
  PerStream<std::shared_ptr<FilteredLog>> filtered;
};

/// Carries one process's stdout and stderr to the console and the logs, as its plan says.
class RankOutput {
 public:
  /// Throws std::system_error if the system is out of descriptors.
  RankOutput(asio::io_context& io, const OutputTargets& targets, const RankPlan& plan);
  ~RankOutput();
  RankOutput(const RankOutput&) = delete;
  RankOutput& operator=(const RankOutput&) = delete;

  /// The process's stdin, stdout and stderr.
  std::vector<UniqueFd> take_descriptors();

  /// Passes on all that has been written so far.
  void drain();

  void follow_terminal_size();

  const std::string& stderr_tail() const { return stderr_tail_; }

  /// When it last wrote; now, if it is waiting for a slow reader. Nothing if it has never written.
  std::optional<Time> last_activity(Time now) const;

 private:
  struct Route {
    std::string label;
    std::unique_ptr<Console::Source> console;
    std::unique_ptr<LogFile> log;
    std::function<void(std::string_view)> filter;
    std::unique_ptr<RankStream> stream;
  };

  std::optional<TerminalSize> size_for(Stream stream) const;
  void pass_on(Stream stream, std::string_view bytes);

  Console& console_;
  bool reads_stdin_;
  PerStream<Route> routes_;
  std::string stderr_tail_;
  std::optional<Time> last_write_;
};

}  // namespace dtrain::launch
