#pragma once

#include <sys/types.h>

#include <deque>
#include <functional>
#include <optional>

#include "launcher/process/keeper.h"
#include "launcher/process/keeper_messages.h"
#include "launcher/process/message_socket.h"

namespace dtrain::launch {

/// A rank that has yet to be started.
struct PendingRank {
  keeper::Start start;
  std::vector<UniqueFd> descriptors;
};

/// Throws std::system_error if the program cannot start.
TemplateProcess spawn_template(asio::io_context& io, const keeper::StartTemplate& start,
                               std::vector<UniqueFd> descriptors);

/// The keeper's side of a template process.
class ForkTemplate {
 public:
  struct Callbacks {
    std::function<void(const keeper::Start&, pid_t)> on_forked;
    /// It will fork nothing more. The callback may destroy this object.
    std::function<void(const std::string& reason)> on_gone;
  };

  ForkTemplate(asio::io_context& io, TemplateProcess process, Callbacks callbacks);

  pid_t pid() const { return pid_; }
  bool is_ready() const { return ready_; }

  /// Whether a rank may already exist whose pid has not arrived.
  bool is_forking() const { return ready_ && !pending_.empty(); }

  /// Forks the rank once the template is ready.
  void fork(PendingRank rank);

  /// Takes back the ranks that have not been forked. While `is_forking`, that is only for a
  /// template that is given up.
  std::deque<PendingRank> take_pending() { return std::exchange(pending_, {}); }

 private:
  void request(const PendingRank& rank);
  void on_reply(const forking::Reply& reply);

  Callbacks callbacks_;
  pid_t pid_ = 0;
  std::optional<MessageSocket> socket_;
  std::deque<PendingRank> pending_;
  bool ready_ = false;
};

}  // namespace dtrain::launch
