#pragma once

#include <torch/optim/optimizer.h>

#include "dtrain/distributed/group.h"
#include "dtrain/tensors.h"

namespace dtrain {

/// While it lives, operations on this thread run in `precision` where that is safe. Let it cover
/// the forward pass and the loss, but not the backward pass.
class Autocast {
 public:
  Autocast(c10::Device device, Precision precision);
  ~Autocast();
  Autocast(const Autocast&) = delete;
  Autocast& operator=(const Autocast&) = delete;

 private:
  c10::DeviceType device_;
  bool was_enabled_;
  at::ScalarType previous_type_;
};

struct LossScalerOptions {
  double initial_scale = 65536;
  std::int64_t growth_interval = 2000;  ///< Steps without overflow after which the scale doubles.
};

/// Keeps small fp16 gradients from vanishing, as torch.amp.GradScaler does:
///
///   scaler.scale(loss).backward();
///   if (scaler.unscale(optimizer)) optimizer.step();
class LossScaler {
 public:
  explicit LossScaler(Group group = world(), const LossScalerOptions& options = {});

  at::Tensor scale(const at::Tensor& loss) const { return loss * scale_.to(loss.device()); }

  /// Undoes the scaling of the gradients, and adapts the scale. A collective: if any rank's
  /// gradients overflowed, it returns false on all of them.
  [[nodiscard]] bool unscale(torch::optim::Optimizer& optimizer);

  /// The same without waiting for the device. Returns a tensor that holds 1 after an overflow and
  /// else 0. It is the same tensor at every call.
  const at::Tensor& unscale_on_device(const std::vector<at::Tensor>& gradients);

  double current_scale() const { return scale_.item<double>(); }

  /// What unscaling changes. They are not copies.
  std::vector<at::Tensor> tensors() const { return {scale_, good_steps_}; }

  TensorMap state_dict() const;
  void load_state_dict(const TensorMap& state);

 private:
  Group group_;
  std::int64_t growth_interval_;
  at::Tensor scale_;
  at::Tensor good_steps_;
  at::Tensor overflowed_;
};

}  // namespace dtrain
