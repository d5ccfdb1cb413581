#include "runtime/snapshot/frozen.h"

#include <algorithm>

#include "runtime/ipc/wire.h"

namespace dtrain::runtime {
namespace {

// Less than this is not worth a file.
constexpr std::uint64_t kSmallestSet = 1 << 20;
constexpr int kMostThaws = 20;

}  // namespace

void FrozenSets::follow(const Share& share) {
  auto earlier = std::exchange(records_, {});
  for (std::size_t index = 0; index < share.tensors().size(); ++index) {
    const HeldTensor& tensor = share.tensors()[index];
    if (tensor.rest == HeldTensor::Rest::kChanges) continue;
    const std::pair key(tensor.name, tensor.region);
    (records_[key] = earlier[key]).tensor = index;
  }
  is_sorted_ = false;
}

std::vector<std::size_t> FrozenSets::to_watch(bool is_for_disk) const {
  std::vector<std::size_t> tensors;
  for (const auto& [key, record] : records_) {
    if (is_for_disk || record.frozen_in || !record.fingerprint) tensors.push_back(record.tensor);
  }
  return tensors;
}

/// Returns whether it has frozen or thawed.
bool FrozenSets::note(Record& record, std::uint64_t fingerprint, bool is_for_disk) const {
  const std::optional<std::uint64_t> last = std::exchange(record.fingerprint, fingerprint);
  if (last && last != fingerprint) {
    record.calm_saves = 0;
    if (!std::exchange(record.frozen_in, std::nullopt)) return false;
    record.thaws = std::min(record.thaws + 1, kMostThaws);
    return true;
  }
  if (record.frozen_in) return false;
  if (last && (!is_for_disk || ++record.calm_saves < (1 << record.thaws) / 2)) return false;
  record.frozen_in = round_;
  return true;
}

bool FrozenSets::update(const Share& share, const Share::Fingerprints& found, bool is_for_disk) {
  ++round_;
  for (auto& [key, record] : records_) {
    const std::optional<std::uint64_t>& fingerprint = found[record.tensor];
    if (fingerprint && note(record, *fingerprint, is_for_disk)) is_sorted_ = false;
  }
  if (std::exchange(is_sorted_, true)) return false;
  sort(share);
  return true;
}

bool FrozenSets::are_current(const Share::Fingerprints& found) const {
  return is_sorted_ && std::ranges::all_of(records_, [&](const auto& entry) {
           const Record& record = entry.second;
           return !record.frozen_in || record.fingerprint == found[record.tensor];
         });
}

void FrozenSets::sort(const Share& share) {
  struct Forming {
    std::vector<std::size_t> pieces;
    std::string content;
    std::uint64_t bytes = 0;
  };
  std::map<std::tuple<int, HeldTensor::Rest, std::string>, Forming> forming;
  sets_.clear();
  changing_.clear();
  for (std::size_t at = 0; at < share.pieces().size(); ++at) {
    const Piece& piece = share.pieces()[at];
    const HeldTensor& tensor = share.tensors()[share.origins()[at].tensor];
    const auto found = records_.find({tensor.name, tensor.region});
    const std::optional<int> round =
        found == records_.end() ? std::nullopt : found->second.frozen_in;
    if (!round) {
      changing_.push_back(at);
      continue;
    }
    const std::size_t tracked_at = rank_in_name(piece.name) ? piece.name.find('/', 6) + 1 : 0;
    Forming& set =
        forming[{*round, tensor.rest, piece.name.substr(0, piece.name.find('/', tracked_at))}];
    set.pieces.push_back(at);
    set.content += wire::encode(piece) + wire::encode(found->second.fingerprint);
    set.bytes += count_bytes(piece.type, piece.region);
  }
  for (auto& [key, set] : forming) {
    if (set.bytes < kSmallestSet) {
      changing_.insert(changing_.end(), set.pieces.begin(), set.pieces.end());
    } else {
      sets_.push_back({frozen_digest(set.content), std::move(set.pieces)});
    }
  }
}

}  // namespace dtrain::runtime
