#pragma once

#include "runtime/session/check_in.h"
#include "runtime/session/state.h"
#include "runtime/snapshot/frozen.h"
#include "runtime/storage/storage.h"

namespace dtrain::runtime {

/// One rank's side of its snapshots: gets its share of the state into the store's memory, or makes
/// ready to have it read where it is. None of this is a collective.
class Capture {
 public:
  using Duration = std::chrono::steady_clock::duration;

  struct Result {
    CheckIn::Copies copies{.alike = 0};
    std::optional<std::string> not_finite;
    /// Its copy from a GPU is under way, until `await_device`.
    bool is_on_device = false;
    /// If there are any, the state has not been copied, and must stay as it is until `release`.
    std::vector<LiveFile> live_files;
    Duration waiting{};  ///< For a slot, for memory, or for the GPU to finish the step.
    Duration comparing{};
  };

  /// `state` must outlive it.
  explicit Capture(State& state) : state_(state) {}

  /// Makes the state say what it holds. With `divides`, replicas are divided among the peers.
  void list(const Peers& peers, bool divides);
  bool has_listed() const { return share_.has_value(); }
  void release() { state_.release(); }

  /// These follow `list`. Without `may_copy` it takes no memory.
  Result take(SnapshotClient& client, bool is_for_disk, bool may_copy);
  void await_device(Result& result);

  /// Of what was last taken. The slot or the live state must still be as it was then.
  std::optional<std::uint64_t> fingerprint_of_taken() const;
  /// It is equal to that if the state is the same. Nothing if some of it is on a GPU.
  std::optional<std::uint64_t> fingerprint_of_state();

 private:
  Share::Fingerprints inspect(const std::vector<std::size_t>& tensors, bool checks, Result& result);
  std::vector<LiveFile> files_of_sets() const;
  LiveFile file_of(const std::string& digest, const std::vector<std::size_t>& pieces) const;
  void copy(SnapshotClient& client, const Share::Fingerprints& known, Result& result);
  std::uint64_t with_sets(std::uint64_t fingerprint) const;

  State& state_;
  std::optional<Share> share_;
  Share::Memory memory_;
  FrozenSets frozen_;
  int rank_ = 0;
  std::vector<Piece> changing_;
  std::vector<LiveFile> frozen_files_;
  std::vector<std::string> checked_;  // the frozen files that are known to be finite
  Share::Places places_;              // empty if the last was taken live
  std::vector<std::size_t> replicas_on_device_;
};

}  // namespace dtrain::runtime
