#pragma once

#include <source_location>

#include "dtrain/checkpoint/training_state.h"
#include "runtime/session/state.h"

namespace dtrain::detail {

/// Turns what a C++ program tracks into a session's pieces.
class SessionState final : public runtime::State {
 public:
  /// `state` must outlive it. `site` is where the program made its Checkpointer.
  SessionState(TrainingState& state, Group group, std::string config, std::source_location site)
      : state_(state), group_(std::move(group)), config_(std::move(config)), site_(site) {}

  runtime::Training identify() override;
  void load(runtime::CheckpointReader reader, const std::string& name) override;

  Listing list(bool divides) override;
  void release() override { values_.clear(); }

  Inspection inspect_on_device(const std::vector<std::size_t>& tensors, bool checks) override;
  void read_from_device(runtime::Share::Origin from, std::span<char> bytes) override;
  void begin_device_copy(const runtime::Share& share, const runtime::Share::Places& places,
                         std::span<char> slot, const std::vector<std::size_t>& replicas) override;
  DeviceCopy await_device_copy() override { return std::exchange(device_copy_, {}); }

  std::optional<std::string> find_not_finite() override;
  std::string show(const std::string& name) const override;

 private:
  TrainingState& state_;
  Group group_;
  std::string config_;
  std::source_location site_;
  std::vector<runtime::HeldTensor> tensors_;  // These three go together.
  std::vector<at::Tensor> values_;
  std::vector<const char*> memory_;
  DeviceCopy device_copy_;
};

}  // namespace dtrain::detail
