#include "runtime/snapshot/share.h"

#include <utility>

namespace dtrain::runtime {

std::optional<Piece> share_of(const std::string& name, const TensorType& type, const Peers& peers) {
  // A tensor is cut only if each peer gets this much. A smaller one goes whole to one of them.
  constexpr std::uint64_t kSmallestCut = 64 << 10;
  Piece piece{name, type, Region::all_of(type), !peers.write_to_disk, /*is_shared=*/true};
  if (count_bytes(type, piece.region) >= kSmallestCut * peers.count) {
    const std::int64_t elements = count_elements(type.shape);
    const std::int64_t first = elements * peers.index / peers.count;
    piece.region = Region::range(first, (elements * (peers.index + 1) / peers.count) - first);
  } else if (std::cmp_not_equal(crc32_of(name) % peers.count, peers.index)) {
    return std::nullopt;
  }
  return piece;
}

}  // namespace dtrain::runtime
