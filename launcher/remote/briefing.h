#pragma once

#include <string>
#include <vector>

#include "dtrain/terminal.h"
#include "launcher/output/stream.h"
#include "launcher/plan/job.h"

namespace dtrain::launch {

/// All that an agent needs to know. It arrives on the agent's stdin, through ssh, so no part of it
/// is ever shell text or shows in a process list.
struct Briefing {
  JobRequest request;  ///< With this host's name, slots and node rank.
  std::vector<std::string> coordinator_addresses;
  fs::path working_directory;
  Environment variables;
  PerStream<std::optional<TerminalSize>>
      terminals;  ///< Where the launcher's streams are terminals.
};

/// The protocol version, and then the briefing as a frame.
std::string encode_briefing(const Briefing& briefing);

/// Reads just that much, since what follows is the ranks' input. Throws InputError.
Briefing read_briefing(int fd);

/// The launcher's variables that hosts get too.
Environment variables_to_pass_on(const Environment& environment);

}  // namespace dtrain::launch
