#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "dtrain/terminal.h"
#include "launcher/event_loop.h"
#include "launcher/plan/stream.h"

namespace dtrain::launch {

/// When a line that has no newline yet is shown. A terminal always gets it, after a moment.
enum class Unfinished {
  kHeld,
  kPromptsShown,  ///< For the rank that reads stdin.
  kShown,         ///< For a rank that has the output to itself, and so the terminal's cursor too.
};

/// The launcher's stdout and stderr, shared in whole lines between the ranks and the launcher.
class Console {
 public:
  /// One rank's stream. Destroying it puts out its last, unfinished line.
  class Source {
   public:
    virtual ~Source() = default;
    virtual void write(std::string_view bytes) = 0;

    /// Treats unfinished lines at least as Unfinished::kPromptsShown does, from now on.
    virtual void show_prompts() = 0;

    /// Calls `resume` once the reader has caught up, which may be at once. Until then the source
    /// should not be fed, so that its rank waits as it would on any pipe.
    virtual void when_ready(std::function<void()> resume) = 0;
  };

  explicit Console(asio::io_context& io);
  ~Console();

  std::unique_ptr<Source> open(Stream stream, const std::string& label, Unfinished unfinished);

  /// For an agent whose streams lead, through ssh, to these terminals of its launcher.
  void stand_in_for(const PerStream<std::optional<TerminalSize>>& terminals);

  /// Nothing unless the stream is a terminal.
  std::optional<TerminalSize> terminal(Stream stream) const;

  /// A message of the launcher's own, on stderr.
  void say(const std::string& message);

  /// Calls `done` once all is written, or the reader has taken nothing for `patience`, after
  /// saying what was lost, if anything was. A further call replaces an earlier one.
  void flush(std::optional<Duration> patience, std::function<void()> done);

  bool has_lost_output() const;

 private:
  struct Outlet;
  class RankSource;

  void on_progress(Outlet& outlet);
  void continue_flush();
  void end_flush();

  asio::io_context& io_;
  PerStream<std::shared_ptr<Outlet>> outlets_;  // the same one if both lead to the same place
  Alarm patience_alarm_;
  std::optional<Duration> patience_;
  std::function<void()> flushed_;
  bool losses_are_told_ = false;
};

}  // namespace dtrain::launch
