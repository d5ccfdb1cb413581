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

using StreamEnds = PerStream<RankStream::Ends>;

/// Pipes or terminals for a process's stdout and stderr. These two throw std::system_error if the
/// system is out of descriptors.
StreamEnds make_stream_ends(const Console& console, const RankPlan& plan);
UniqueFd open_stdin(const RankPlan& plan);

/// Carries one process's stdout and stderr to the console and the logs, as its plan says.
class RankOutput {
 public:
  RankOutput(asio::io_context& io, const OutputTargets& targets, const RankPlan& plan,
             StreamEnds ends);
  ~RankOutput();
  RankOutput(const RankOutput&) = delete;
  RankOutput& operator=(const RankOutput&) = delete;

  /// The process's stdin, stdout and stderr.
  std::vector<UniqueFd> take_descriptors();

  /// Passes on all that has been written so far.
  void drain();

  void follow_terminal_size();

  /// Shows its prompts without waiting for a newline, as those of the rank that reads stdin are.
  void show_prompts();

  const std::string& tail(Stream stream) const { return routes_[stream].tail; }
  std::optional<Time> last_write(Stream stream) const { return routes_[stream].last_write; }

  /// When it last wrote; now, if it is waiting for a slow reader. Nothing if it has never written.
  std::optional<Time> last_activity(Time now) const;

 private:
  struct Route {
    std::unique_ptr<Console::Source> console;
    std::unique_ptr<LogFile> log;
    std::function<void(std::string_view)> filter;
    std::string tail;
    std::optional<Time> last_write;
    std::unique_ptr<RankStream> stream;
  };

  void pass_on(Stream stream, std::string_view bytes);

  Console& console_;
  RankPlan plan_;
  PerStream<Route> routes_;
};

}  // namespace dtrain::launch
