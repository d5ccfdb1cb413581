#pragma once

#include <cstdint>
#include <string>

namespace dtrain::launch {

/// A node's place in one attempt.
struct Placement {
  int attempt = 0;
  int node_rank = 0;
  int node_count = 1;
  int first_rank = 0;
  int world_size = 1;
};

/// How a node got through to the coordinator.
struct Reach {
  std::string coordinator;
  std::uint16_t port = 0;
  std::string own_address;
};

/// What a node's ranks are told about the network.
struct StoreRoute {
  std::string address;
  std::uint16_t port = 0;
  std::string interface;       ///< That collectives should use; empty to let them choose.
  bool is_rank_zeros = false;  ///< Rank 0 is to host the store there, and not the launcher.
};

}  // namespace dtrain::launch
