#pragma once

#include <optional>

#include "dtrain/distributed/group.h"

namespace dtrain {

/// What follows a BatchNorm. Doing it in the same pass saves most of their memory traffic.
enum class AfterNorm { kNothing, kRelu, kReluAndMaxPool2 };

namespace detail {

struct NormCall {
  at::Tensor running_mean;  ///< Both may be undefined.
  at::Tensor running_var;
  bool uses_batch_statistics = true;
  double momentum = 0.1;
  double eps = 1e-5;
  std::optional<Group> group;  ///< Whose batches count as one.
  AfterNorm after = AfterNorm::kNothing;
};

/// As at::batch_norm; `weight` and `bias` may be undefined. With a group and batch statistics, this
/// and its backward pass are collectives. It cannot be differentiated twice.
at::Tensor batch_norm(const at::Tensor& input, const at::Tensor& weight, const at::Tensor& bias,
                      const NormCall& call);

}  // namespace detail
}  // namespace dtrain
