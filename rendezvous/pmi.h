#pragma once

#include <map>
#include <memory>
#include <string>
#include <vector>

#include "rendezvous/session.h"

// PMI-1, by which the ranks of an MPICH program learn their places and find each other. A message
// is one line of `name=value` words, of which the first is `cmd`.
namespace dtrain::store {

inline constexpr std::size_t kMaxPmiLineBytes = 4096;
inline constexpr std::size_t kMaxPmiKeyBytes = 64;
inline constexpr std::size_t kMaxPmiValueBytes = 1024;
inline constexpr std::size_t kMaxPmiKeys = 1 << 18;

/// The keys and the barrier of one attempt's ranks.
class PmiState {
 public:
  /// MPI_Abort may return, since it counts on the launcher to end every rank. This must not call
  /// back into the state.
  using OnAbort = std::function<void(int rank, std::int64_t code)>;

  /// `ranks_by_node` is in the order of the ranks.
  PmiState(const std::vector<int>& ranks_by_node, Send send, OnAbort on_abort);

  /// The session must not outlive this state.
  std::unique_ptr<Session> open(ClientId client);

  bool has_been_used() const { return !ranks_.empty(); }

  /// For a rank that has ended: whether it began MPI and did not end it, and has peers.
  bool has_deserted(int rank) const {
    return size_ > 1 && ranks_.contains(rank) && !ranks_.at(rank).is_final;
  }

 private:
  class Client;

  struct Rank {
    ClientId client = 0;
    bool is_connected = true;
    bool is_final = false;
  };

  void join(int rank, ClientId client);
  void enter_barrier(int rank);

  Send send_;
  OnAbort on_abort_;
  std::string name_;
  int size_ = 0;
  std::map<int, Rank> ranks_;
  std::map<int, ClientId> in_barrier_;
  std::map<std::string, std::string> values_;
  std::map<std::string, std::string> services_;  // of MPI_Publish_name
};

}  // namespace dtrain::store
