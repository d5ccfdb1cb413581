#include "runtime/snapshot/share.h"

#include <algorithm>
#include <utility>

#include "runtime/ipc/wire.h"
#include "runtime/snapshot/fingerprint.h"
#include "runtime/snapshot/finite.h"

namespace dtrain::runtime {
namespace {

/// The range that this rank copies of a tensor that all ranks hold alike. Nothing if a peer copies
/// all of it.
std::optional<Region> range_of(const HeldTensor& tensor, const Peers& peers) {
  // A tensor is cut only if each peer gets this much. A smaller one goes whole to one of them.
  constexpr std::uint64_t kSmallestCut = 64 << 10;
  const Region all = Region::all_of(tensor.type);
  if (count_bytes(tensor.type, all) < kSmallestCut * peers.count) {
    const bool is_own = std::cmp_equal(crc32_of(tensor.name) % peers.count, peers.index);
    return is_own ? std::optional(all) : std::nullopt;
  }
  const std::int64_t elements = count_elements(tensor.type.shape);
  const std::int64_t first = elements * peers.index / peers.count;
  return Region::range(first, (elements * (peers.index + 1) / peers.count) - first);
}

}  // namespace

Share::Share(std::vector<HeldTensor> tensors, const Peers& peers)
    : tensors_(std::move(tensors)), peers_(peers) {
  using enum HeldTensor::Holders;
  std::string alike;
  for (std::size_t index = 0; index < tensors_.size(); ++index) {
    const auto& [name, type, region, holders, must_be_finite, weight, rest] = tensors_[index];
    if (holders == kFirstCounts && peers.index != 0) continue;
    const bool is_spare = holders == kAnotherToo || (holders != kThisRank && !peers.write_to_disk);
    if (holders != kAllAlike) {
      pieces_.push_back({name, type, region, is_spare});
      origins_.push_back({index});
      continue;
    }
    alike += name + wire::encode(type);
    if (const std::optional<Region> range = range_of(tensors_[index], peers)) {
      pieces_.push_back({name, type, *range, is_spare, /*is_shared=*/true});
      origins_.push_back({index, range->offset[0] * size_of(type.element)});
    } else if (must_be_finite) {
      left_to_peers_.push_back(index);
    }
  }
  alike_ = crc32_of(alike);
}

std::string_view Share::bytes_of(std::size_t piece, Memory memory) const {
  const auto [tensor, first_byte] = origins_[piece];
  if (memory[tensor] == nullptr) return {};
  return {memory[tensor] + first_byte, count_bytes(pieces_[piece].type, pieces_[piece].region)};
}

std::vector<Piece> Share::pieces(const std::vector<std::size_t>& chosen) const {
  std::vector<Piece> pieces;
  pieces.reserve(chosen.size());
  for (const std::size_t piece : chosen) pieces.push_back(pieces_[piece]);
  return pieces;
}

std::uint64_t Share::balance_of(const Fingerprints& known) const {
  std::uint64_t balance = 0;
  for (std::size_t index = 0; index < tensors_.size(); ++index) {
    const HeldTensor& tensor = tensors_[index];
    if (const auto& fingerprint = known[index]; fingerprint && tensor.weight != 0)
      balance += tensor.weight * scramble(crc32_of(tensor.name) + *fingerprint);
  }
  return balance;
}

Share::Copied Share::copy(Memory memory, const Places& places, const Fingerprints& known) const {
  // What has just been copied is still in the cache for its fingerprint.
  constexpr std::size_t kPart = 256 << 10;
  Copied copied;
  Fingerprints found = known;
  std::size_t next_piece = 0;
  for (std::size_t index = 0; index < tensors_.size(); ++index) {
    const HeldTensor& tensor = tensors_[index];
    const bool has_piece = next_piece < pieces_.size() && origins_[next_piece].tensor == index;
    const std::size_t first = has_piece ? origins_[next_piece].first_byte : 0;
    const std::span<char> place = has_piece ? places[next_piece++] : std::span<char>();
    if (memory[index] == nullptr) continue;
    const std::string_view all(memory[index], count_bytes(tensor.type, tensor.region));
    const auto checked = tensor.must_be_finite ? std::optional(tensor.type.element) : std::nullopt;
    const bool compares = tensor.weight != 0 && !known[index];
    std::uint64_t sum = 0;
    for (std::size_t at = 0; at < all.size(); at += kPart) {
      const std::size_t begin = std::max(at, first);
      const std::size_t end = std::min(at + kPart, first + place.size());
      if (begin < end && !copy_if_finite(all.substr(begin, end - begin),
                                         place.subspan(begin - first, end - begin), checked))
        return {.not_finite = tensor.name};
      if (!compares) continue;
      const auto began = std::chrono::steady_clock::now();
      sum += fingerprint_of(all.substr(at, kPart), at);
      copied.comparing += std::chrono::steady_clock::now() - began;
    }
    if (compares) found[index] = sum;
  }
  copied.balance = balance_of(found);
  return copied;
}

std::optional<std::string> Share::check_the_rest(Memory memory) const {
  for (const std::size_t index : left_to_peers_) {
    const HeldTensor& tensor = tensors_[index];
    const std::uint64_t size = count_bytes(tensor.type, tensor.region);
    if (memory[index] != nullptr && !is_finite(tensor.type.element, {memory[index], size}))
      return tensor.name;
  }
  return std::nullopt;
}

std::optional<std::uint64_t> Share::fingerprint(Memory memory,
                                                const std::vector<std::size_t>& pieces) const {
  std::uint64_t sum = 0;
  for (const std::size_t piece : pieces) {
    const std::string_view bytes = bytes_of(piece, memory);
    if (bytes.size() != count_bytes(pieces_[piece].type, pieces_[piece].region)) return {};
    sum = scramble(sum + fingerprint_of(bytes));
  }
  return sum;
}

std::uint64_t Share::fingerprint(const Places& places, const std::vector<std::size_t>& pieces) {
  std::uint64_t sum = 0;
  for (const std::size_t piece : pieces)
    sum = scramble(sum + fingerprint_of({places[piece].data(), places[piece].size()}));
  return sum;
}

}  // namespace dtrain::runtime
