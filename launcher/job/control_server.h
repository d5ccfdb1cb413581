#pragma once

#include <functional>
#include <list>
#include <memory>
#include <set>

#include <boost/asio/local/stream_protocol.hpp>

#include "launcher/event_loop.h"
#include "launcher/observe/control.h"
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
  using Socket = asio::local::stream_protocol::socket;

  /// A client that waits for the nodes.
  struct Question {
    Question(asio::io_context& io, std::shared_ptr<Socket> asker)
        : client(std::move(asker)), alarm(io) {}

    std::shared_ptr<Socket> client;
    Alarm alarm;
    std::variant<Survey, Profiles> answer;
    Depth depth = Depth::kCollectives;
    std::set<int> answered;  // nodes for a survey, and ranks for a profile
    std::optional<int> expected;
  };

  using Questions = std::list<Question>;

  void admit(UniqueFd socket);
  void serve(const std::shared_ptr<Socket>& client, char request);
  void survey(const std::shared_ptr<Socket>& client, Depth depth);
  void profile(const std::shared_ptr<Socket>& client, const ProfileRequest& request);
  Question& await_nodes(const std::shared_ptr<Socket>& client, Duration patience);
  void answer_complete_questions();
  void answer(Questions::iterator question);

  asio::io_context& io_;
  Callbacks callbacks_;
  std::optional<runtime::Acceptor> acceptor_;
  Questions questions_;
  Lifetime lifetime_;
};

}  // namespace dtrain::launch
