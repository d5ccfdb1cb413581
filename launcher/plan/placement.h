#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace dtrain::launch {

/// A node's place in one attempt.
struct Placement {
  int attempt = 0;
  int node_rank = 0;
  int node_count = 1;
  int first_rank = 0;
  int world_size = 1;
  std::vector<int> uneven_ranks;  ///< Of every node, in order; empty if all have as many.
  std::string launch;             ///< The same in all attempts of a job, and another in a resume.
  std::int64_t replay_until = 0;  ///< The last step to watch for a value that is not finite.
};

/// How a node got through to the coordinator.
struct Reach {
  std::string coordinator;
  std::uint16_t port = 0;
  std::string own_address;
  std::string outside_address;  ///< Where other machines reach the coordinator, if any do.
};

/// Where rank 0 can listen for the others.
struct RankZero {
  std::string address;           ///< From the coordinator, an empty one is its own.
  std::uint16_t store_port = 0;  ///< Set if it is to host c10d's store, in place of the launcher.
  std::uint16_t free_port = 0;   ///< For JAX's coordination service.
};

/// What a node's ranks are told about the network.
struct StoreRoute {
  std::string address;
  std::uint16_t port = 0;
  std::string interface;  ///< That collectives should use; empty to let them choose.
  RankZero rank_zero;
};

}  // namespace dtrain::launch
