#pragma once

#include <cstdint>
#include <deque>
#include <map>
#include <memory>
#include <string>
#include <unordered_map>

#include "rendezvous/session.h"
#include "rendezvous/store_protocol.h"

namespace dtrain::store {

/// The store's keys, queues and waiting clients. It does no I/O: requests go in and replies come
/// out, to the client that asked or to others whose wait is now over.
class State {
 public:
  explicit State(Send send) : send_(std::move(send)) {}

  /// The session must not outlive this state.
  std::unique_ptr<Session> open(ClientId client);

  /// Throws ProtocolError, having changed nothing, if the client must be disconnected.
  void handle(ClientId client, Request request);

  /// Forgets what `client` was waiting for.
  void disconnect(ClientId client);

  std::size_t waiting_clients() const { return waits_.size(); }

 private:
  /// Who waits on a key, by the order of arrival or by barrier size.
  using Line = std::multimap<std::int64_t, ClientId>;
  using Lines = std::unordered_map<std::string, Line>;

  struct Wait {
    Lines* lines;
    std::unordered_map<std::string, Line::iterator> places;  // the keys still missing
  };

  bool is_present(const std::string& key) const;
  const std::string& value_of(const std::string& key) const;
  void set(const std::string& key, std::string value);
  std::string compare_set(Request& request);
  std::int64_t add(const std::string& key, std::int64_t increment);
  std::string multi_get(const Request& request) const;
  std::string queue_pop(const std::string& key);
  std::string list_keys() const;
  void wait(ClientId client, const Request& request);
  void barrier(ClientId client, const std::string& key, std::int64_t size);
  void enqueue(ClientId client, Lines& lines, const std::string& key, std::int64_t position);
  bool release_first(Lines& lines, const std::string& key, std::int64_t up_to);
  void release_all(Lines& lines, const std::string& key, std::int64_t up_to);

  Send send_;
  std::unordered_map<std::string, std::string> values_;
  std::unordered_map<std::string, std::deque<std::string>> queues_;  // never holds an empty queue
  Lines key_lines_;
  Lines barrier_lines_;
  std::unordered_map<ClientId, Wait> waits_;
};

}  // namespace dtrain::store
