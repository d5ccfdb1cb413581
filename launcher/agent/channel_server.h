#pragma once

#include "launcher/agent/probe_messages.h"
#include "launcher/process/message_socket.h"
#include "runtime/ipc/acceptor.h"
#include "runtime/storage/channel.h"

namespace dtrain::launch {

/// The agent's end of runtime/storage/channel.h: Unix sockets without a file, which admit only
/// this user's processes of the current attempt. Neither reading nor sending blocks.
class ChannelServer {
 public:
  struct Callbacks {
    /// An exception from these two cuts the client off.
    std::function<void(int client, int local_rank, const runtime::channel::Request&)> on_request;
    std::function<void(int client, int local_rank, const probe::Message&)> on_message;
    std::function<void(int client)> on_gone;
  };

  ChannelServer(asio::io_context& io, Callbacks callbacks);

  /// `address` is where the job's other nodes reach this one.
  void begin_attempt(int attempt, const std::string& address);

  /// The value of kChannelVariable for a rank.
  std::string variable_for(int attempt, int local_rank) const;

  void reply(int client, const runtime::channel::Reply& reply);
  /// For a probe.
  void send(int client, const Json& message, std::vector<UniqueFd> descriptors = {});
  int process_of(int client) { return peer_process(clients_.at(client).socket->fd()); }

  /// Delivers all that has been sent so far.
  void drain();

 private:
  struct Client {
    std::optional<MessageSocket> socket;
    std::optional<int> local_rank;  // once it has said hello
  };

  void admit(bool is_probe, UniqueFd socket);
  template <class Message>
  void receive(int id, const Message& message);
  void drop(int id);

  asio::io_context& io_;
  Callbacks callbacks_;
  std::string name_;
  runtime::Acceptor probes_;
  runtime::Acceptor sessions_;
  int attempt_ = -1;
  std::string address_;
  std::map<int, Client> clients_;
  int last_id_ = 0;
};

}  // namespace dtrain::launch
