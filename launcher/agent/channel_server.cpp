#include "launcher/agent/channel_server.h"

#include "dtrain/random_id.h"
#include "dtrain/text.h"

namespace dtrain::launch {
namespace {

UniqueFd listen_for_ranks(const std::string& name) {
  UniqueFd listener = listen_on_abstract_socket('\0' + name);
  if (!listener) throw_errno("cannot open a socket for the ranks");
  return listener;
}

}  // namespace

ChannelServer::ChannelServer(asio::io_context& io, Callbacks callbacks)
    : io_(io),
      callbacks_(std::move(callbacks)),
      name_("dtrain/" + random_id()),
      probes_(io, listen_for_ranks(name_), std::bind_front(&ChannelServer::admit, this, true)),
      sessions_(io, listen_for_ranks(name_ + runtime::kFramesSuffix),
                std::bind_front(&ChannelServer::admit, this, false)) {}

void ChannelServer::begin_attempt(int attempt, const std::string& address) {
  attempt_ = attempt;
  address_ = address;
  while (!clients_.empty()) drop(clients_.begin()->first);
}

std::string ChannelServer::variable_for(int attempt, int local_rank) const {
  return strf("{}:{}:{}", attempt, local_rank, name_);
}

template <class Message>
void ChannelServer::receive(int id, const Message& message) try {
  constexpr bool kIsProbe = std::is_same_v<Message, probe::Message>;
  std::optional<int>& local_rank = clients_.at(id).local_rank;
  if (!local_rank) {
    const auto& hello = std::get<runtime::channel::Hello>(message);
    if (hello.version != runtime::kChannelVersion || hello.attempt != attempt_) return drop(id);
    local_rank = hello.local_rank;
    if (!kIsProbe) reply(id, runtime::channel::Welcome{address_});
  } else if constexpr (kIsProbe) {
    callbacks_.on_message(id, *local_rank, message);
  } else {
    callbacks_.on_request(id, *local_rank, message);
  }
} catch (const std::exception&) {
  drop(id);
}

void ChannelServer::admit(bool is_probe, UniqueFd socket) {
  if (!is_own_user(socket.get())) return;
  const int id = ++last_id_;
  const auto take = [this, id](const auto& message) { receive(id, message); };
  clients_[id].socket.emplace(
      io_, std::move(socket),
      is_probe ? lines_of<probe::Message>(take) : frames_of<runtime::channel::Request>(take),
      [this, id] { drop(id); });
}

void ChannelServer::drain() {
  sessions_.accept_waiting();
  probes_.accept_waiting();
  for (auto client = clients_.begin(); client != clients_.end();) {
    const int id = client->first;
    client->second.socket->drain();
    client = clients_.upper_bound(id);
  }
}

void ChannelServer::reply(int client, const runtime::channel::Reply& reply) {
  if (clients_.contains(client)) clients_.at(client).socket->send(reply);
}

void ChannelServer::send(int client, const Json& message, std::vector<UniqueFd> descriptors) {
  if (clients_.contains(client))
    clients_.at(client).socket->send_line(message, std::move(descriptors));
}

void ChannelServer::drop(int id) {
  if (clients_.erase(id) > 0) callbacks_.on_gone(id);
}

}  // namespace dtrain::launch
