#pragma once

#include <sys/types.h>

#include <functional>
#include <string>

#include "dtrain/files.h"
#include "launcher/event_loop.h"
#include "runtime/rank/environment.h"

namespace dtrain::launch {

/// One run of a user's hook under `sh -c`. What it leaves in its process group ends with it.
class ShellCommand {
 public:
  /// Takes how it failed, with its last line of output, or nothing if it succeeded. It may destroy
  /// the command.
  using OnEnded = std::function<void(const std::string& problem)>;

  /// `input` is all that it gets from the job, so no text of a rank's becomes part of a command.
  ShellCommand(asio::io_context& io, const std::string& command, const Environment& environment,
               std::string_view input, Duration limit, OnEnded on_ended);
  ~ShellCommand() { reap(); }
  ShellCommand(const ShellCommand&) = delete;
  ShellCommand& operator=(const ShellCommand&) = delete;

 private:
  void look();
  int reap();

  Duration limit_;
  Time began_ = Clock::now();
  OnEnded on_ended_;
  std::optional<MemoryFile> output_;
  std::string problem_;
  Alarm alarm_;
  pid_t pid_ = 0;
};

}  // namespace dtrain::launch
