#pragma once

#include <functional>
#include <map>
#include <memory>

#include <boost/asio/local/stream_protocol.hpp>

#include "dtrain/json.h"
#include "launcher/event_loop.h"

namespace dtrain::launch {

/// The agent's end of runtime/channel.h: a Unix socket without a file, which admits only this
/// user's processes of the current attempt. Neither reading nor sending blocks.
class ChannelServer {
 public:
  struct Callbacks {
    /// An exception from this cuts the client off.
    std::function<void(int client, int local_rank, const Json&)> on_message;
    std::function<void(int client)> on_gone;
  };

  ChannelServer(asio::io_context& io, Callbacks callbacks);
  ~ChannelServer();

  /// `address` is where the job's other nodes reach this one.
  void begin_attempt(int attempt, const std::string& address);

  /// The value of kChannelVariable for a rank.
  std::string variable_for(int attempt, int local_rank) const;

  void send(int client, const Json& message);

  /// For a client that waits for nothing else.
  void send_with_descriptor(int client, const Json& message, UniqueFd descriptor);

  int process_of(int client) const;

  /// Delivers all that has been sent so far.
  void drain();

 private:
  struct Client;

  void await_clients();
  bool accept_waiting();
  void await_input(int id);
  void receive(int id);
  void dispatch(int id, const Json& message);
  void flush(int id);
  void drop(int id);

  Callbacks callbacks_;
  std::string name_;
  asio::local::stream_protocol::acceptor acceptor_;
  Alarm retry_;
  int attempt_ = -1;
  std::string address_;
  std::map<int, std::unique_ptr<Client>> clients_;
  int last_id_ = 0;
  Lifetime lifetime_;
};

}  // namespace dtrain::launch
