#pragma once

#include <functional>
#include <memory>
#include <vector>

#include "launcher/output/console.h"
#include "launcher/plan/job.h"
#include "launcher/supervisor/roster.h"

namespace dtrain::launch {

/// The command that starts an agent on `host`.
std::vector<std::string> agent_command(const Job& job, const Host& host);

/// Starts an agent on each of a job's hosts through ssh, and brings their output to the console.
/// The agents join over the network, as any node does; they are known here by their place in the
/// list. In a job with spares or restarts, a host that is lost or does not answer is dialled again.
class HostStarter {
 public:
  struct Callbacks {
    /// Every host but the spares has joined or failed, and some have failed.
    std::function<void(const std::string& problems)> on_unfit;
    /// The ssh of a host that had joined has ended.
    std::function<void(NodeId, const std::string& reason)> on_disconnected;
  };

  /// `addresses` and `port` are where the agents may find the coordinator.
  HostStarter(asio::io_context& io, Console& console, const Job& job,
              std::vector<std::string> addresses, std::uint16_t port, Callbacks callbacks);
  ~HostStarter();

  /// Whether the first attempt waits for the agent from that place.
  bool is_expected(int place) const;
  void on_joined(int node_rank, NodeId node);

  /// Standard input goes to the host that has been prompting the longest, if any is.
  void on_prompting(NodeId node, bool is_prompting);

  /// Ends the ssh of a node that was given up. Returns whether the first attempt needs it.
  bool hang_up(NodeId node);

  /// Starts no further host, and ends the ssh of those that have not joined.
  void stop_starting();

  bool is_done() const;

  /// Whether some host's output waits for the console's reader.
  bool is_throttled() const;

 private:
  struct Session;

  void start_more();
  void start(Session& session);
  void pass_on(Session& session, Stream stream, std::string_view bytes);
  void forward_stdin();
  void end_input();
  void reap();
  void on_exit(Session& session, int wait_status);
  void dial(Session& session);
  void dial_later(Session& session);
  void fail(Session& session, const std::string& problem);

  asio::io_context& io_;
  Console& console_;
  const Job& job_;
  std::vector<std::string> addresses_;
  std::uint16_t port_;
  Callbacks callbacks_;
  SignalWatcher child_signals_;
  std::vector<std::unique_ptr<Session>> sessions_;
  std::size_t started_ = 0;
  bool is_stopping_ = false;
  std::vector<NodeId> prompting_;
  Session* stdin_reader_ = nullptr;
  pid_t stdin_pump_ = 0;
};

}  // namespace dtrain::launch
