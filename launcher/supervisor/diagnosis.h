#pragma once

#include <string>
#include <vector>

#include "launcher/supervisor/messages.h"
#include "launcher/supervisor/verdict.h"

namespace dtrain::launch {

/// What one rank's end says, taken by itself.
struct Diagnosis {
  FailureKind kind = FailureKind::kExit;
  std::string how;
  std::string message;
  std::vector<std::string> quote;
  bool permanent = false;
  bool timed_out = false;        ///< For kLostPeer: the peer fell silent, rather than went away.
  double recorded_at = 0;        ///< Epoch seconds from its error file; 0 without one.
  bool lost_peer_later = false;  ///< Its own error was followed by the loss of a peer.
  bool was_overrun = false;      ///< For kLostPeer: the peer sent more than it expected.
  std::optional<CollectiveLog> collectives;
  Incident incident;
};

/// Reads the status, stderr and error file of a rank that failed.
Diagnosis diagnose(const RankEnd& end);

}  // namespace dtrain::launch
