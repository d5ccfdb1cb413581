#include "dtrain/checkpoint/share.h"

#include <algorithm>
#include <cstring>

#include <ATen/ATen.h>

#include "dtrain/checkpoint/safetensors.h"
#include "dtrain/checkpoint/saved_state.h"
#include "runtime/checkpoint/checksum.h"
#include "runtime/snapshot/finite.h"

namespace dtrain::detail {
namespace {

// A tensor is cut only if each peer gets this much. A smaller one goes whole to one of them.
constexpr std::size_t kSmallestCut = 64 << 10;

/// Returns whether what it copied is finite, or need not be.
bool copy_bytes(std::string_view from, std::span<char> to,
                std::optional<formats::Element> checked) {
  if (!checked) {
    std::ranges::copy(from, to.begin());
    return true;
  }
  // Each part is checked while it is still in the cache.
  constexpr std::size_t kPart = 128 << 10;
  for (std::size_t at = 0; at < from.size(); at += kPart) {
    const std::string_view part = from.substr(at, kPart);
    std::memcpy(to.data() + at, part.data(), part.size());
    if (!runtime::is_finite(*checked, part)) return false;
  }
  return true;
}

}  // namespace

Share::Share(const std::vector<HeldTensor>& state, const Peers& peers) {
  for (const auto& [key, part, holders, must_be_finite] : state) {
    const bool is_dense = part.values.is_non_overlapping_and_dense();
    const at::Tensor values = is_dense ? part.values : part.values.contiguous();
    Source source{key, flat_view(values.detach()), must_be_finite};
    std::int64_t first = part.first;

    if (holders == HeldTensor::Holders::kAllAlike &&
        values.nbytes() >= kSmallestCut * peers.count) {
      first = values.numel() * peers.index / peers.count;
      source.values =
          source.values.slice(0, first, values.numel() * (peers.index + 1) / peers.count);
    } else if (holders == HeldTensor::Holders::kAllAlike) {
      if (std::cmp_not_equal(runtime::crc32_of(key) % peers.count, peers.index)) {
        if (must_be_finite) left_to_peers_.push_back(std::move(source));
        continue;
      }
    } else if (holders == HeldTensor::Holders::kFirstCounts && peers.index != 0) {
      continue;
    }
    pieces_.push_back({key, stored_type_of(key, part.whole.defined() ? part.whole : values),
                       runtime::Region::range(first, source.values.numel()),
                       holders != HeldTensor::Holders::kThisRank && !peers.write_to_disk});
    sources_.push_back(std::move(source));
  }
}

std::optional<std::string> Share::copy_to(const std::vector<std::span<char>>& places) const {
  for (std::size_t i = 0; i < sources_.size(); ++i) {
    const auto& [key, values, must_be_finite] = sources_[i];
    const std::span<char> place = places[i];
    const auto checked = must_be_finite ? std::optional(pieces_[i].type.element) : std::nullopt;
    if (values.is_cpu()) {
      if (!copy_bytes(view_of(values), place, checked)) return key;
      continue;
    }
    at::from_blob(place.data(), values.sizes(), values.scalar_type()).copy_(values);
    if (checked && !runtime::is_finite(*checked, {place.data(), place.size()})) return key;
  }
  return std::nullopt;
}

std::optional<std::string> Share::check_the_rest() const {
  for (const Source& source : left_to_peers_) {
    const at::Tensor values = source.values.cpu();
    if (!runtime::is_finite(element_of(source.key, values.scalar_type()), view_of(values)))
      return source.key;
  }
  return std::nullopt;
}

}  // namespace dtrain::detail
