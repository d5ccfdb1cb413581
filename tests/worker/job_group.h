#pragma once

#include <algorithm>

#include "dtrain/checkpoint/training_state.h"

namespace dtrain::test {

/// The ranks that run these tests together.
inline const Group& job_group() {
  static const Group kGroup =
      detail::set_world(Group::from_environment({.timeout = std::chrono::seconds(120)}));
  return kGroup;
}

inline bool is_same_on_all_ranks(const at::Tensor& tensor) {
  const std::vector<at::Tensor> all = job_group().all_gather(tensor);
  return std::ranges::all_of(all, [&](const at::Tensor& other) { return other.equal(tensor); });
}

/// This rank's rows of a batch that is split unevenly: rank 1 gets none, and the last the most.
inline at::Tensor own_rows(const at::Tensor& batch, std::int64_t dim = 0) {
  const auto start = [&](int rank) {
    return rank == job_group().size() ? batch.size(dim)
                                      : std::min(rank, 1) * 2 * std::max(rank - 1, 1);
  };
  return batch.slice(dim, start(job_group().rank()), start(job_group().rank() + 1));
}

inline double distance(const at::Tensor& a, const at::Tensor& b) {
  TORCH_CHECK(a.sizes() == b.sizes(), a.sizes(), " is not ", b.sizes());
  return a.numel() == 0 ? 0 : (a.to(at::kDouble) - b.to(at::kDouble)).abs().max().item<double>();
}

inline TensorMap own_state(const TrainingState& state) {
  TensorMap tensors;
  for (const detail::HeldTensor& held : state.held_tensors(job_group().rank()))
    tensors[held.key] = held.part.values.detach();
  return tensors;
}

}  // namespace dtrain::test
