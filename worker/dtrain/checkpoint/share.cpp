#include "dtrain/checkpoint/share.h"

#include <ATen/ATen.h>

#include "dtrain/checkpoint/safetensors.h"
#include "dtrain/checkpoint/saved_state.h"
#include "runtime/snapshot/finite.h"

namespace dtrain::detail {

Share::Share(const std::vector<HeldTensor>& state, const runtime::Peers& peers) {
  for (const auto& [key, part, holders, must_be_finite] : state) {
    if (holders == HeldTensor::Holders::kFirstCounts && peers.index != 0) continue;
    const bool is_dense = part.values.is_non_overlapping_and_dense();
    const at::Tensor values = is_dense ? part.values : part.values.contiguous();
    Source source{key, flat_view(values.detach()), must_be_finite};
    runtime::Piece piece{key, stored_type_of(key, part.whole.defined() ? part.whole : values),
                         runtime::Region::range(part.first, values.numel()),
                         holders != HeldTensor::Holders::kThisRank && !peers.write_to_disk};

    if (holders == HeldTensor::Holders::kAllAlike) {
      std::optional<runtime::Piece> share = runtime::share_of(key, piece.type, peers);
      if (!share) {
        if (must_be_finite) left_to_peers_.push_back(std::move(source));
        continue;
      }
      piece = std::move(*share);
      source.values = source.values.narrow(0, piece.region.offset[0], piece.region.shape[0]);
    }
    pieces_.push_back(std::move(piece));
    sources_.push_back(std::move(source));
  }
}

std::optional<std::string> Share::copy_to(const std::vector<std::span<char>>& places) const {
  for (std::size_t i = 0; i < sources_.size(); ++i) {
    const auto& [key, values, must_be_finite] = sources_[i];
    const std::span<char> place = places[i];
    const auto checked = must_be_finite ? std::optional(pieces_[i].type.element) : std::nullopt;
    if (values.is_cpu()) {
      if (!runtime::copy_if_finite(view_of(values), place, checked)) return key;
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
