#include "launcher/job/control_server.h"

#include <boost/asio/write.hpp>

#include "runtime/connection.h"
#include "runtime/wire.h"

namespace dtrain::launch {

using boost::system::error_code;

ControlServer::ControlServer(asio::io_context& io, const fs::path& run_dir, Callbacks callbacks)
    : callbacks_(std::move(callbacks)), acceptor_(io), alarm_(io) {
  try {
    acceptor_ = {io, control::address_of(run_dir), /*reuse_addr=*/false};
    accept();
  } catch (const boost::system::system_error& error) {
    callbacks_.warn("dtrain status and dtrain stop will not reach this job: " +
                    error.code().message());
  }
}

void ControlServer::accept() {
  acceptor_.async_accept(lifetime_.guard([this](const error_code& error, Socket socket) {
    if (error) return;
    accept();
    if (!runtime::is_own_user(socket.native_handle())) return;
    const auto client = std::make_shared<Socket>(std::move(socket));
    const auto request = std::make_shared<char>();
    client->async_read_some(
        asio::buffer(request.get(), 1),
        lifetime_.guard(
            [this, client, request](const error_code&, std::size_t) { serve(client, *request); }));
  }));
}

void ControlServer::serve(const std::shared_ptr<Socket>& client, char request) {
  if (request == control::kAskStop) {
    client->release();  // it closes when this process ends, which is what the client waits for
    callbacks_.on_stop();
  } else if (request == control::kAskSurvey) {
    asking_.push_back(client);
    if (alarm_.is_set()) return;
    survey_ = {};
    alarm_.set_in(std::chrono::milliseconds(200), [this] { answer(); });
    callbacks_.on_survey();
  }
}

void ControlServer::note(const RanksInspected& inspected) {
  if (!alarm_.is_set() || inspected.with_stacks) return;
  if (inspected.attempt != survey_.attempt) survey_ = {inspected.attempt};
  survey_.ranks.insert(survey_.ranks.end(), inspected.ranks.begin(), inspected.ranks.end());
}

void ControlServer::answer() {
  const auto reply = std::make_shared<std::string>(wire::encode(survey_));
  for (const auto& client : std::exchange(asking_, {}))
    asio::async_write(*client, asio::buffer(*reply),
                      [client, reply](const error_code&, std::size_t) {});
}

}  // namespace dtrain::launch
