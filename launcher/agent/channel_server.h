#pragma once

#include <functional>
#include <map>
#include <memory>

#include "dtrain/json.h"
#include "launcher/event_loop.h"
#include "runtime/ipc/acceptor.h"
#include "runtime/storage/channel.h"

namespace dtrain::launch {

/// The agent's end of runtime/storage/channel.h: a Unix socket without a file, which admits only
/// this user's processes of the current attempt. Neither reading nor sending blocks.
class ChannelServer {
 public:
  struct Callbacks {
    /// An exception from these two cuts the client off.
    std::function<void(int client, int local_rank, const runtime::channel::Request&)> on_request;
    std::function<void(int client, int local_rank, const Json&)> on_message;
    std::function<void(int client)> on_gone;
  };

  ChannelServer(asio::io_context& io, Callbacks callbacks);
  ~ChannelServer();

  /// `address` is where the job's other nodes reach this one.
  void begin_attempt(int attempt, const std::string& address);

  /// The value of kChannelVariable for a rank.
  std::string variable_for(int attempt, int local_rank) const;

  void reply(int client, const runtime::channel::Reply& reply);
  /// For a probe.
  void send(int client, const Json& message);

  /// For a client that waits for nothing else.
  void send_with_descriptor(int client, const Json& message, UniqueFd descriptor);

  int process_of(int client) const;

  /// Delivers all that has been sent so far.
  void drain();

 private:
  struct Client;

  void admit(UniqueFd socket);
  void await_input(int id);
  void receive(int id);
  void take_frames(int id, std::string_view bytes);
  void take_lines(int id, std::string_view bytes);
  bool greet(int id, const runtime::channel::Hello& hello);
  void write(int id, const std::string& bytes);
  void flush(int id);
  void drop(int id);

  asio::io_context& io_;
  Callbacks callbacks_;
  std::string name_;
  runtime::Acceptor acceptor_;
  int attempt_ = -1;
  std::string address_;
  std::map<int, std::unique_ptr<Client>> clients_;
  int last_id_ = 0;
};

}  // namespace dtrain::launch
