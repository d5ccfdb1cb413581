#include "runtime/storage/channel.h"

#include <poll.h>
#include <sys/socket.h>

#include <array>

#include "dtrain/text.h"
#include "runtime/rank/environment.h"
#include "runtime/rank/progress.h"

namespace dtrain::runtime {
namespace {

class SocketChannel final : public Channel {
 public:
  explicit SocketChannel(UniqueFd socket) : socket_(std::move(socket)) {}

  void send(const channel::Request& request) override {
    unsent_ += wire::frame(wire::encode(request));
    flush();
  }

  // It has no deadline, since the agent may be writing a checkpoint of any size.
  std::optional<channel::Reply> receive(bool waits) override {
    flush();
    // The answer that is awaited may be to a message that is still here.
    for (pollfd room{.fd = socket_.get(), .events = POLLOUT}; waits && !unsent_.empty(); flush())
      ::poll(&room, 1, -1);
    while (true) {
      if (const auto frame = incoming_.take()) return wire::decode<channel::Reply>(frame->message);
      std::array<char, 16384> block;
      const ssize_t count =
          ::recv(socket_.get(), block.data(), block.size(), waits ? 0 : MSG_DONTWAIT);
      if (count < 0 && errno == EAGAIN) return std::nullopt;
      if (count == 0 || (count < 0 && errno != EINTR))
        throw ConnectionError("the connection closed");
      if (count > 0) incoming_.append({block.data(), static_cast<std::size_t>(count)});
    }
  }

 private:
  void flush() {
    if (unsent_.empty()) return;
    const ssize_t count =
        ::send(socket_.get(), unsent_.data(), unsent_.size(), MSG_NOSIGNAL | MSG_DONTWAIT);
    if (count >= 0) {
      unsent_.erase(0, static_cast<std::size_t>(count));
    } else if (errno != EAGAIN && errno != EINTR) {
      unsent_.clear();  // `receive` reports the end
    }
  }

  UniqueFd socket_;
  wire::Frames incoming_;
  std::string unsent_{kFramedChannel};
};

/// A channel on which the hello has been sent, if an agent listens.
AgentConnection call_agent() {
  const auto parts = split(value_of(current_environment(), kChannelVariable), ':');
  if (parts.size() != 3) return {};
  UniqueFd socket = connect_to_abstract_socket('\0' + parts[2]);
  if (!socket || !is_own_user(socket.get())) return {};
  const int process = peer_process(socket.get());
  AgentConnection agent{std::make_unique<SocketChannel>(std::move(socket)), parts[2], "", process};
  agent.channel->send(channel::Hello{kChannelVersion, to_integer(parts[0]).value_or(-1),
                                     to_integer(parts[1]).value_or(-1)});
  return agent;
}

}  // namespace

AgentConnection connect_to_agent() {
  // A rank that cannot open the agent's memory, as in a container, is better off on its own.
  if (!open_own_slot(kProgressVariable, kProgressFileName)) return {};
  AgentConnection agent = call_agent();
  try {
    if (agent.channel)
      agent.address =
          std::get<channel::Welcome>(agent.channel->receive(/*waits=*/true).value()).address;
    return agent;
  } catch (const ConnectionError&) {
    return {};
  }
}

void report_error(const RecordedError& error) {
  if (const AgentConnection agent = call_agent(); agent.channel) agent.channel->send(error);
}

}  // namespace dtrain::runtime
