#pragma once

#include <string>
#include <vector>

#include "dtrain/terminal.h"
#include "launcher/plan/job.h"
#include "launcher/plan/stream.h"

namespace dtrain::launch {

/// All that an agent needs to know. It arrives on the agent's stdin, through ssh, so no part of it
/// is ever shell text or shows in a process list.
struct AgentSpec {
  JobRequest request;  ///< With this host's name, slots and node rank.
  RunReference run;
  std::vector<std::string> coordinator_addresses;
  fs::path working_directory;
  Environment variables;
  PerStream<std::optional<TerminalSize>>
      terminals;  ///< Where the launcher's streams are terminals.
};

/// The protocol version, and then the spec as a frame.
std::string encode_agent_spec(const AgentSpec& spec);

/// Reads just that much, since what follows is the ranks' input. Throws InputError.
AgentSpec read_agent_spec(int fd);

/// The launcher's variables that hosts get too.
Environment variables_to_pass_on(const Job& job);

}  // namespace dtrain::launch
