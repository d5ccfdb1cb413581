#pragma once

#include <chrono>
#include <optional>
#include <span>

#include "runtime/checkpoint/rank_file.h"

namespace dtrain::runtime {

/// The ranks among which replicated state is divided: those of one node, so that every node has all
/// of it.
struct Peers {
  int index = 0;
  int count = 1;
  bool write_to_disk = true;  ///< One node's copy is enough there.

  bool operator==(const Peers&) const = default;
};

/// What a rank holds of one tensor of the state.
struct HeldTensor {
  enum class Holders {
    kThisRank,
    kAnotherToo,   ///< An earlier rank holds the same, and saves it.
    kAllAlike,     ///< All ranks hold all of it alike, so any of them can save any part.
    kFirstCounts,  ///< All hold one, and the first rank's is saved.
  };

  /// Whether it is worth finding out that it has not changed.
  enum class Rest { kChanges, kFrozenParameter, kOther };

  std::string name;
  TensorType type;
  Region region;
  Holders holders = Holders::kThisRank;
  bool must_be_finite = false;
  /// What its fingerprint counts in the balance. The weights of its replicas add up to 0.
  std::int64_t weight = 0;
  Rest rest = Rest::kChanges;

  bool operator==(const HeldTensor&) const = default;
};

/// The pieces of its tensors that one rank copies in a snapshot.
class Share {
 public:
  /// Where each tensor's bytes are. It is null for one on a GPU, which these methods leave out.
  using Memory = std::span<const char* const>;
  /// The memory for each piece. It is empty for one that is not to be copied.
  using Places = std::vector<std::span<char>>;
  /// For each tensor, where it is known.
  using Fingerprints = std::vector<std::optional<std::uint64_t>>;

  struct Origin {
    std::size_t tensor = 0;
    std::size_t first_byte = 0;
  };

  Share(std::vector<HeldTensor> tensors, const Peers& peers);

  const std::vector<HeldTensor>& tensors() const { return tensors_; }
  const Peers& peers() const { return peers_; }
  /// These two go together.
  const std::vector<Piece>& pieces() const { return pieces_; }
  const std::vector<Origin>& origins() const { return origins_; }
  std::vector<Piece> pieces(const std::vector<std::size_t>& chosen) const;

  /// A checksum of the names and types of the tensors that all ranks should hold alike.
  std::uint32_t alike() const { return alike_; }

  struct Copied {
    std::optional<std::string> not_finite;  ///< A tensor at which the copy has ended early.
    /// The ranks' balances add up to 0 if the replicas of every tensor have the same bytes.
    std::uint64_t balance = 0;
    std::chrono::steady_clock::duration comparing{};  ///< The time that went into that.
  };
  Copied copy(Memory memory, const Places& places, const Fingerprints& known) const;
  /// What those tensors add to it.
  std::uint64_t balance_of(const Fingerprints& known) const;

  /// Checks the small tensors that a peer copies, so that the rank on which one of them has stopped
  /// being finite is named.
  std::optional<std::string> check_the_rest(Memory memory) const;

  /// The two are equal if `places` has a copy of what is in `memory`. Nothing if some is on a GPU.
  std::optional<std::uint64_t> fingerprint(Memory memory,
                                           const std::vector<std::size_t>& pieces) const;
  static std::uint64_t fingerprint(const Places& places, const std::vector<std::size_t>& pieces);

 private:
  std::string_view bytes_of(std::size_t piece, Memory memory) const;

  std::vector<HeldTensor> tensors_;
  Peers peers_;
  std::vector<Piece> pieces_;
  std::vector<Origin> origins_;
  std::vector<std::size_t> left_to_peers_;
  std::uint32_t alike_ = 0;
};

}  // namespace dtrain::runtime
