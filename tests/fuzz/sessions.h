#pragma once

#include <map>
#include <memory>

#include "dtrain/text.h"
#include "rendezvous/session.h"
#include "rendezvous/store_protocol.h"

namespace dtrain::test {

/// Plays the server for `state`. In `input`, byte 255 ends a piece, and the next byte names its
/// client.
template <class State>
class Connections {
 public:
  void feed(State& state, std::string_view input) {
    for (const std::string& piece : split(input, '\xFF')) {
      if (piece.empty()) continue;
      const store::ClientId client = static_cast<unsigned char>(piece[0]) % 4;
      if (!sessions_.contains(client)) sessions_[client] = state.open(client);
      if (piece.size() == 1 || !deliver(*sessions_[client], std::string_view(piece).substr(1)))
        sessions_.erase(client);
    }
    sessions_.clear();
  }

  bool is_open(store::ClientId client) const { return sessions_.contains(client); }

 private:
  /// Returns whether the connection stays open.
  static bool deliver(store::Session& session, std::string_view bytes) try {
    while (!bytes.empty() && session.stage() != store::Session::Stage::kOver)
      session.receive(bytes);
    return session.stage() != store::Session::Stage::kOver;
  } catch (const store::ProtocolError&) {
    return false;
  }

  std::map<store::ClientId, std::unique_ptr<store::Session>> sessions_;
};

}  // namespace dtrain::test
