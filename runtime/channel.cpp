#include "runtime/channel.h"

#include <poll.h>
#include <sys/socket.h>

#include <boost/algorithm/hex.hpp>
#include <nlohmann/json.hpp>

#include "dtrain/text.h"
#include "runtime/connection.h"
#include "runtime/progress.h"
#include "runtime/rank_environment.h"

namespace dtrain::runtime {
namespace {

class SocketChannel final : public Channel {
 public:
  explicit SocketChannel(UniqueFd socket) : socket_(socket.get()), incoming_(std::move(socket)) {}

  void send(const Json& message) override {
    unsent_ += to_text(message) + '\n';
    flush();
  }

  std::optional<Json> receive(bool waits) override {
    flush();
    // The answer that is awaited may be to a message that is still here.
    for (pollfd room{.fd = socket_, .events = POLLOUT}; waits && !unsent_.empty(); flush())
      ::poll(&room, 1, -1);
    return incoming_.try_receive(waits ? Connection::Timeout() : std::chrono::milliseconds(0));
  }

 private:
  void flush() {
    if (unsent_.empty()) return;
    const ssize_t count =
        ::send(socket_, unsent_.data(), unsent_.size(), MSG_NOSIGNAL | MSG_DONTWAIT);
    if (count >= 0) {
      unsent_.erase(0, static_cast<std::size_t>(count));
    } else if (errno != EAGAIN && errno != EINTR) {
      unsent_.clear();  // `receive` reports the end
    }
  }

  int socket_;
  Connection incoming_;
  std::string unsent_;
};

/// A channel on which the hello has been sent, if an agent listens.
AgentConnection call_agent() {
  const auto parts = split(value_of(current_environment(), kChannelVariable), ':');
  if (parts.size() != 3) return {};
  UniqueFd socket = connect_to_abstract_socket('\0' + parts[2]);
  if (!socket || !is_own_user(socket.get())) return {};
  const int process = peer_process(socket.get());
  AgentConnection agent{std::make_unique<SocketChannel>(std::move(socket)), parts[2], "", process};
  agent.channel->send({{"type", "hello"},
                       {"version", kChannelVersion},
                       {"attempt", to_integer(parts[0]).value_or(-1)},
                       {"local_rank", to_integer(parts[1]).value_or(-1)}});
  return agent;
}

}  // namespace

AgentConnection connect_to_agent() {
  // A rank that cannot open the agent's memory, as in a container, is better off on its own.
  if (!open_own_slot(kProgressVariable, kProgressFileName)) return {};
  AgentConnection agent = call_agent();
  try {
    if (agent.channel) agent.address = agent.channel->receive(/*waits=*/true)->value("address", "");
    return agent;
  } catch (const ConnectionError&) {
    return {};
  }
}

void report_error(const RecordedError& error) {
  if (const AgentConnection agent = call_agent(); agent.channel) {
    agent.channel->send({{"type", "error"},
                         {"message", error.message},
                         {"stack", error.stack},
                         {"time", error.time},
                         {"permanent", error.permanent}});
  }
}

RecordedError error_in(const Json& message) {
  return {message.at("message"), message.value("stack", ""), message.value("time", 0.0),
          message.value("permanent", false)};
}

std::string encode_path(const fs::path& path) { return boost::algorithm::hex(path.native()); }

fs::path decode_path(const std::string& digits) { return boost::algorithm::unhex(digits); }

}  // namespace dtrain::runtime
