#include "runtime/storage/channel.h"

#include <sys/socket.h>

#include "dtrain/text.h"
#include "runtime/ipc/inbox.h"
#include "runtime/rank/environment.h"
#include "runtime/rank/progress.h"

namespace dtrain::runtime {
namespace {

class SocketChannel final : public Channel {
 public:
  SocketChannel(UniqueFd socket, std::chrono::milliseconds patience) : socket_(std::move(socket)) {
    limit_waits(socket_.get(), patience);
  }

  void send(const channel::Request& request) override {
    unsent_ += wire::frame(wire::encode(request));
    flush();
  }

  std::optional<channel::Reply> receive(bool waits) override {
    flush();
    for (bool has_asked = false;;) {
      // The answer that is awaited may be to a message that is still here.
      if (waits) send_all(socket_.get(), std::exchange(unsent_, ""));
      if (const auto frame = inbox_.take_frame()) return wire::decode<channel::Reply>(frame->bytes);
      const Inbox::Read read = inbox_.read_from(socket_.get(), waits);
      if (read == Inbox::Read::kClosed) throw ConnectionError("the connection closed");
      if (read == Inbox::Read::kSome) continue;
      if (!waits) return std::nullopt;
      // A save of any size may be under way, so it is enough that the agent still answers.
      if (std::exchange(has_asked, true)) throw ConnectionError("the launcher does not answer");
      send(channel::Recall{});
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
  Inbox inbox_;
  std::string unsent_;
};

/// A channel on which the hello has been sent, if an agent listens.
AgentConnection call_agent() {
  const auto parts = split(value_of(current_environment(), kChannelVariable), ':');
  if (parts.size() != 3) return {};
  UniqueFd socket = connect_to_abstract_socket('\0' + parts[2] + kFramesSuffix);
  if (!socket || !is_own_user(socket.get())) return {};
  const int process = peer_process(socket.get());
  AgentConnection agent{make_channel(std::move(socket), std::chrono::minutes(15)), parts[2], "",
                        process};
  agent.channel->send(channel::Hello{kChannelVersion, to_integer(parts[0]).value_or(-1),
                                     to_integer(parts[1]).value_or(-1)});
  return agent;
}

}  // namespace

std::unique_ptr<Channel> make_channel(UniqueFd socket, std::chrono::milliseconds patience) {
  return std::make_unique<SocketChannel>(std::move(socket), patience);
}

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
