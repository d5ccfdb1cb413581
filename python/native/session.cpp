#include "python/native/session.h"

#include <nlohmann/json.hpp>

#include "dtrain/formats/safetensors_header.h"
#include "runtime/progress.h"
#include "runtime/snapshot/finite.h"

namespace dtrain::python {
namespace {

// Snapshots may take 2% of the time. A tenth of that is left for what is too small to be timed.
constexpr double kSnapshotShare = 0.018;

runtime::Pacing::Duration duration_in(const Json& seconds) {
  return std::chrono::duration_cast<runtime::Pacing::Duration>(
      std::chrono::duration<double>(seconds.get<double>()));
}

}  // namespace

Session::Session(const Json& arguments)
    : rank_(arguments.at("rank")),
      size_(arguments.at("size")),
      folder_(runtime::decode_path(arguments.at("folder"))),
      keep_(arguments.at("keep")),
      pacing_({.is_leader = rank_ == 0,
               .every_seconds = arguments.at("every_seconds"),
               .snapshot_share = kSnapshotShare},
              Clock::now()) {}

Json Session::call(const std::string& name, const Json& arguments, const Callback& callback) {
  if (name == "restore") return restore(callback);
  if (name == "vote") return vote();
  if (name == "decide") return decide(arguments);
  if (name == "begin") return begin(arguments.at("step"), arguments.at("is_for_disk"));
  if (name == "shares") return describe_shares();
  if (name == "copy") return copy(memory_at<std::uintptr_t>(arguments.at("addresses")));

  if (name == "begin_steps") begin_steps(arguments.at("step"));
  if (name == "plan") plan(arguments.at("pieces"));
  if (name == "submit") storage().submit(info_, is_for_disk_);
  if (name == "note_snapshot") note_snapshot(arguments);
  if (name == "note_delay") pacing_.note_delay(duration_in(arguments.at("seconds")));
  if (name == "wait_for_disk") wait_for_disk();
  if (name == "release_signals") signals_.reset();
  if (name == "leave_to_agent" && storage_) storage_->leave_to_agent();
  return {};
}

std::vector<std::string> Session::all_gather(const std::string& bytes) {
  std::vector<std::string> all;
  for (const Json& one : (*callback_)("all_gather", {{"hex", runtime::encode_path(bytes)}}))
    all.push_back(runtime::decode_path(one));
  return all;
}

std::string Session::broadcast(const std::string& bytes) {
  return runtime::decode_path((*callback_)("broadcast", {{"hex", runtime::encode_path(bytes)}}));
}

runtime::CheckpointStorage& Session::storage() {
  if (!storage_) throw std::logic_error("the session has not restored");
  return *storage_;
}

Json Session::restore(const Callback& callback) {
  callback_ = &callback;
  // Reading may take as long as the disk needs, and is not a hang.
  own_slot().phase = Phase::kStarting;
  own_slot().has_checkpointer = 1;
  runtime::Ranks& ranks = *this;
  storage_ = std::make_unique<runtime::CheckpointStorage>(ranks, folder_, keep_, "");
  const auto restored = storage_->restore([&](auto reader, const std::string& name) {
    const std::unique_ptr<Object> checkpoint = wrap_reader(std::move(reader), name);
    callback("load", {{"reader", address_of(checkpoint.get())}});
  });
  own_slot().phase = Phase::kWaiting;
  if (!restored) return {{"step", 0}, {"is_saved", false}};
  timer_.restore(restored->info.step_seconds);
  return {{"step", restored->info.step}, {"is_saved", restored->is_saved}};
}

void Session::begin_steps(std::int64_t step) {
  if (!signals_) signals_.emplace();
  if (own_slot().first_step == 0) own_slot().first_step = step + 1;
  report_step(step + 1);
  timer_.begin_step();
}

bool Session::end_step(std::int64_t step) {
  pacing_.note_step(timer_.end_step());
  report_step(step + 1);
  report_alive();
  return pacing_.is_check_in_due(step);
}

Json Session::vote() {
  const runtime::Pacing::Situation situation{detail::StopSignals::ask_to_stop(),
                                             signals_ && signals_->take_request_to_save(),
                                             storage().can_snapshot()};
  const int status = detail::StopSignals::exit_status();
  return Json::array({pacing_.vote(situation, Clock::now()), status == 0 ? 0 : status - 128});
}

Json Session::decide(const Json& arguments) {
  pacing_.note_check_in(duration_in(arguments.at("seconds")));
  pacing_.note_counting(duration_in(arguments.at("counting")));
  detail::report_saving(duration_in(arguments["seconds"]));
  const auto decision = pacing_.decide(arguments.at("step"), arguments.at("sums"), Clock::now());
  return Json::array({decision.stop, decision.save, decision.snapshot});
}

void Session::plan(const Json& tensors) {
  enum Field { kName, kElement, kShape, kOrder, kBox, kIsAlike, kIsSpare, kMustBeFinite };
  pieces_.clear();
  shares_.clear();
  for (tensor_count_ = 0; tensor_count_ < tensors.size(); ++tensor_count_) {
    const Json& tensor = tensors[tensor_count_];
    const auto element = formats::safetensors_element(tensor.at(kElement).get<std::string>());
    if (!element) throw std::invalid_argument("a tensor has no stored type");
    const runtime::TensorType type{*element, tensor.at(kShape), tensor.at(kOrder)};
    std::optional<runtime::Piece> piece;
    std::size_t first_byte = 0;
    if (tensor.at(kIsAlike) == true) {
      piece = runtime::share_of(tensor[kName], type, storage().peers());
      if (!piece) continue;
      first_byte = piece->region.offset[0] * size_of(*element);
    } else {
      const Json& box = tensor.at(kBox);
      piece = {
          tensor[kName], type,
          box.is_null() ? runtime::Region::all_of(type) : runtime::Region{box.at(0), box.at(1)},
          tensor.at(kIsSpare)};
    }
    pieces_.push_back(std::move(*piece));
    shares_.push_back({tensor_count_, first_byte, tensor.at(kMustBeFinite)});
  }
}

/// Returns the slot's address and size, or null if there is no memory.
Json Session::begin(std::int64_t step, bool is_for_disk) {
  // The slot may still be on its way to a slow disk.
  own_slot().phase = Phase::kSaving;
  auto places = storage().begin(pieces_, step, is_for_disk);
  own_slot().phase = Phase::kWaiting;
  report_alive();
  if (!places) return {};
  places_ = std::move(*places);
  info_ = {step, size_, timer_.total_seconds()};
  is_for_disk_ = is_for_disk;
  const std::span<char> slot = storage().slot_memory();
  return Json::array({address_of(slot.data()), slot.size()});
}

/// For each tensor: the first byte of this rank's share, its size and its position in the slot.
Json Session::describe_shares() {
  Json all(tensor_count_, nullptr);
  for (std::size_t i = 0; i < shares_.size(); ++i) {
    if (places_[i].empty()) continue;
    all[shares_[i].tensor] = {shares_[i].first_byte, places_[i].size(),
                              places_[i].data() - storage().slot_memory().data()};
  }
  return all;
}

/// A tensor whose address is 0 is left out. Returns the name of one that is not finite.
Json Session::copy(const std::uintptr_t* addresses) {
  for (std::size_t i = 0; i < shares_.size(); ++i) {
    const auto& [tensor, first_byte, must_be_finite] = shares_[i];
    if (addresses[tensor] == 0) continue;
    const std::string_view bytes(memory_at<char>(addresses[tensor] + first_byte),
                                 places_[i].size());
    const auto checked = must_be_finite ? std::optional(pieces_[i].type.element) : std::nullopt;
    if (!runtime::copy_if_finite(bytes, places_[i], checked)) return pieces_[i].name;
  }
  return {};
}

// Mapping a slot happens once, and waiting for the disk is not the snapshot's doing.
void Session::note_snapshot(const Json& arguments) {
  const Clock::time_point now = Clock::now();
  const Clock::duration time = duration_in(arguments.at("seconds"));
  detail::report_saving(time);
  pacing_.note_snapshot(now - time + duration_in(arguments.at("setting_up")), now,
                        arguments.at("is_for_disk"));
}

void Session::wait_for_disk() {
  const Clock::time_point began = Clock::now();
  own_slot().phase = Phase::kSaving;
  storage().wait_for_disk();
  own_slot().phase = Phase::kWaiting;
  report_alive();
  detail::report_saving(Clock::now() - began);
}

}  // namespace dtrain::python
