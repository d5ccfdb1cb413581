#pragma once

#include <functional>
#include <memory>
#include <vector>

#include <boost/asio/local/stream_protocol.hpp>

#include "launcher/event_loop.h"
#include "launcher/observe/control.h"

namespace dtrain::launch {

/// The coordinator's end of observe/control.h.
class ControlServer {
 public:
  struct Callbacks {
    std::function<void()> on_survey;  ///< Should have the nodes inspect their ranks.
    std::function<void()> on_stop;
    std::function<void(const std::string&)> warn;
  };

  ControlServer(asio::io_context& io, const fs::path& run_dir, Callbacks callbacks);

  void note(const RanksInspected& inspected);

 private:
  using Socket = asio::local::stream_protocol::socket;

  void accept();
  void serve(const std::shared_ptr<Socket>& client, char request);
  void answer();

  Callbacks callbacks_;
  asio::local::stream_protocol::acceptor acceptor_;
  Alarm alarm_;
  Survey survey_;
  std::vector<std::shared_ptr<Socket>> asking_;
  Lifetime lifetime_;
};

}  // namespace dtrain::launch
