#pragma once

#include "launcher/plan/machine.h"
#include "launcher/process/message_socket.h"

namespace dtrain::launch {

/// A process beside the job, such as the mirror's, that talks over a socket. It and all below it
/// are killed with this object, which a callback may destroy.
///
/// It ignores what a scheduler or a terminal sends to all of a job's processes, since its work
/// lasts longer than the ranks'.
class SideProcess {
 public:
  /// The socket becomes its descriptors with those `numbers`. Throws std::system_error.
  SideProcess(asio::io_context& io, const std::vector<std::string>& command,
              const Environment& environment, const std::vector<int>& numbers, Receiver receiver,
              std::function<void()> on_gone);
  ~SideProcess() { end(); }

  MessageSocket& socket() { return *socket_; }

  /// Returns whether it had exited with 0 by itself.
  bool end();

 private:
  std::optional<MessageSocket> socket_;
  pid_t pid_ = 0;
};

/// The command that runs `main` of one of the launcher's own Python modules, without the probe.
std::vector<std::string> python_command(const Machine& machine, const Environment& environment,
                                        const std::string& module,
                                        std::vector<std::string> arguments);

}  // namespace dtrain::launch
