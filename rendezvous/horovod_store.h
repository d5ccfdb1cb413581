#pragma once

#include <map>
#include <memory>
#include <set>
#include <string>

#include "rendezvous/session.h"

// The HTTP store by which the ranks of Horovod's Gloo controller find each other: PUT, GET and
// DELETE on /<scope>/<key>.
namespace dtrain::store {

inline constexpr std::size_t kMaxHttpHeaderBytes = 8192;
inline constexpr std::size_t kMaxHorovodBytes = 1 << 30;

/// The scopes and keys of one attempt's ranks.
class HorovodState {
 public:
  explicit HorovodState(Send send, std::size_t capacity = kMaxHorovodBytes)
      : send_(std::move(send)), capacity_(capacity) {}

  /// The session must not outlive this state.
  std::unique_ptr<Session> open(ClientId client);

  bool has_been_used() const { return has_been_used_; }
  std::size_t stored_bytes() const { return stored_bytes_; }

 private:
  class Client;

  struct Scope {
    std::map<std::string, std::string> values;
    std::set<std::string> unfinished;  // the members that have not yet sent DELETE
  };

  const std::string* find(const std::string& scope, const std::string& key) const;
  /// Returns false if there is no room.
  bool put(const std::string& scope, const std::string& key, std::string value);
  void finish(const std::string& scope, const std::string& member);

  Send send_;
  std::size_t capacity_;
  std::map<std::string, Scope> scopes_;
  std::size_t stored_bytes_ = 0;
  bool has_been_used_ = false;
};

}  // namespace dtrain::store
