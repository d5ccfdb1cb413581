#pragma once

#include <functional>
#include <list>
#include <set>

#include "launcher/observe/control.h"
#include "launcher/process/message_socket.h"
#include "launcher/supervisor/roster.h"
#include "runtime/ipc/acceptor.h"

namespace dtrain::launch {

/// The coordinator's end of observe/control.h.
class ControlServer {
 public:
  struct Callbacks {
    /// These two should ask the nodes, and return at once with the number of nodes, or of ranks.
    std::function<int(Depth)> on_survey;
    std::function<int(const ProfileRequest&)> on_profile;
    std::function<void(Survey&)> complete;  ///< Adds what only the supervisor knows.
    std::function<void()> on_stop;
    std::function<void(const std::string&)> warn;
  };

  ControlServer(asio::io_context& io, const fs::path& run_dir, Callbacks callbacks);

  void on_report(NodeId node, const NodeReport& report);

 private:
  /// A client, until it hangs up.
  struct Question {
    explicit Question(asio::io_context& io) : alarm(io) {}

    std::optional<MessageSocket> client;
    Alarm alarm;
    std::variant<Survey, Profiles> answer;
    Depth depth = Depth::kCollectives;
    std::set<int> answered;                // nodes for a survey, and ranks for a profile
    std::optional<std::int64_t> expected;  // while it awaits them
  };

  void admit(UniqueFd socket);
  void serve(Question& question, const control::Request& request);
  void answer_if_complete(Question& question);

  asio::io_context& io_;
  Callbacks callbacks_;
  std::optional<runtime::Acceptor> acceptor_;
  std::list<Question> questions_;
};

}  // namespace dtrain::launch
