#include "runtime/session/capture.h"

#include <algorithm>
#include <cstring>
#include <numeric>

#include "runtime/snapshot/fingerprint.h"
#include "runtime/snapshot/finite.h"

namespace dtrain::runtime {
namespace {

using Clock = std::chrono::steady_clock;

}  // namespace

void Capture::list(const Peers& peers, bool divides) {
  auto [tensors, memory] = state_.list(divides);
  memory_ = memory;
  if (!tensors || (share_ && *tensors == share_->tensors())) return;
  frozen_.follow(share_.emplace(std::move(*tensors), peers));
}

/// With `checks`, it also looks for one that is not finite.
Share::Fingerprints Capture::inspect(const std::vector<std::size_t>& tensors, bool checks,
                                     Result& result) {
  Share::Fingerprints found(memory_.size());
  std::vector<std::size_t> on_device;
  for (const std::size_t index : tensors) {
    const HeldTensor& tensor = share_->tensors()[index];
    if (memory_[index] == nullptr) {
      on_device.push_back(index);
      continue;
    }
    const std::string_view bytes(memory_[index], count_bytes(tensor.type, tensor.region));
    found[index] = fingerprint_of(bytes);
    if (checks && tensor.must_be_finite && !result.not_finite &&
        !is_finite(tensor.type.element, bytes))
      result.not_finite = tensor.name;
  }
  if (on_device.empty()) return found;
  const State::Inspection inspection = state_.inspect_on_device(on_device, checks);
  for (std::size_t at = 0; at < on_device.size(); ++at)
    found[on_device[at]] = inspection.fingerprints.at(at);
  if (!result.not_finite) result.not_finite = inspection.not_finite;
  result.waiting += std::chrono::duration_cast<Duration>(inspection.waiting);
  return found;
}

LiveFile Capture::file_of(const std::string& digest, const std::vector<std::size_t>& pieces) const {
  return LiveFile::of({rank_, digest}, *share_, pieces,
                      [this](Share::Origin from, std::span<char> bytes) {
                        const char* const memory = memory_[from.tensor];
                        if (memory == nullptr) return state_.read_from_device(from, bytes);
                        std::memcpy(bytes.data(), memory + from.first_byte, bytes.size());
                      });
}

std::vector<LiveFile> Capture::files_of_sets() const {
  std::vector<LiveFile> files;
  files.reserve(frozen_.sets().size() + 1);
  for (const auto& [digest, pieces] : frozen_.sets()) files.push_back(file_of(digest, pieces));
  return files;
}

Capture::Result Capture::take(SnapshotClient& client, bool is_for_disk, bool may_copy) {
  Result result{{.alike = share_->alike()}};
  const Share::Fingerprints known = inspect(frozen_.to_watch(is_for_disk), false, result);
  rank_ = client.rank();
  if (frozen_.update(*share_, known, is_for_disk)) {
    changing_ = share_->pieces(frozen_.changing());
    frozen_files_ = files_of_sets();
  }
  places_.clear();
  try {
    if (may_copy) copy(client, known, result);
  } catch (const NoRoom& shortage) {
    if (!client.has_two_slots()) result.copies.shortage = shortage.what();
  }
  if (result.copies.are_whole) {
    if (is_for_disk && !result.not_finite) result.not_finite = share_->check_the_rest(memory_);
  } else if (is_for_disk) {
    std::vector<std::size_t> all(memory_.size());
    std::iota(all.begin(), all.end(), 0);
    result.copies.balance = share_->balance_of(inspect(all, /*checks=*/true, result));
    result.copies.are_whole = result.copies.is_live = true;
    result.live_files = frozen_files_;
    result.live_files.push_back(file_of("", frozen_.changing()));
  }
  return result;
}

void Capture::copy(SnapshotClient& client, const Share::Fingerprints& known, Result& result) {
  const Clock::time_point began = Clock::now();
  std::vector<std::string> digests;
  for (const auto& [digest, pieces] : frozen_.sets()) {
    if (std::ranges::count(checked_, digests.emplace_back(digest)) > 0) continue;
    std::vector<std::size_t> tensors;
    tensors.reserve(pieces.size());
    for (const std::size_t piece : pieces) tensors.push_back(share_->origins()[piece].tensor);
    inspect(tensors, /*checks=*/true, result);
  }
  if (!result.not_finite) checked_ = digests;
  const Share::Places places =
      client.begin(changing_, frozen_files_, [this] { state_.forget_slots(); });
  places_.resize(share_->pieces().size());
  for (std::size_t at = 0; at < places.size(); ++at) places_[frozen_.changing()[at]] = places[at];
  result.waiting = std::max(result.waiting, Clock::now() - began);

  replicas_on_device_.clear();
  for (std::size_t index = 0; index < memory_.size(); ++index) {
    if (memory_[index] != nullptr) continue;
    result.is_on_device = true;
    if (share_->tensors()[index].weight != 0 && !known[index]) replicas_on_device_.push_back(index);
  }
  if (result.is_on_device)
    state_.begin_device_copy(*share_, places_, client.slot_memory(), replicas_on_device_);
  const Share::Copied copied = share_->copy(memory_, places_, known);
  if (!result.not_finite) result.not_finite = copied.not_finite;
  result.copies.are_whole = true;
  result.copies.balance = copied.balance;
  result.comparing = copied.comparing;
}

void Capture::await_device(Result& result) {
  if (!std::exchange(result.is_on_device, false)) return;
  const auto [not_finite, is_whole, fingerprints] = state_.await_device_copy();
  Share::Fingerprints found(share_->tensors().size());
  for (std::size_t at = 0; at < fingerprints.size(); ++at)
    found[replicas_on_device_.at(at)] = fingerprints[at];
  result.copies.balance += share_->balance_of(found);
  result.copies.are_whole = is_whole;
  if (!result.not_finite) result.not_finite = not_finite;
}

std::uint64_t Capture::with_sets(std::uint64_t fingerprint) const {
  for (const FrozenSets::Set& set : frozen_.sets())
    fingerprint = scramble(fingerprint + fingerprint_of(set.digest));
  return fingerprint;
}

std::optional<std::uint64_t> Capture::fingerprint_of_taken() const {
  const auto changing = places_.empty() ? share_->fingerprint(memory_, frozen_.changing())
                                        : Share::fingerprint(places_, frozen_.changing());
  return changing ? std::optional(with_sets(*changing)) : std::nullopt;
}

std::optional<std::uint64_t> Capture::fingerprint_of_state() {
  Result ignored;
  if (!frozen_.are_current(inspect(frozen_.to_watch(false), false, ignored))) return std::nullopt;
  const auto changing = share_->fingerprint(memory_, frozen_.changing());
  return changing ? std::optional(with_sets(*changing)) : std::nullopt;
}

}  // namespace dtrain::runtime
