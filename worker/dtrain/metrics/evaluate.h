#pragma once

#include <cstdint>
#include <functional>

#include "dtrain/data/dataset.h"
#include "dtrain/distributed/group.h"

namespace dtrain {

struct Evaluation {
  double loss = 0;      ///< Mean cross-entropy.
  double accuracy = 0;  ///< From 0 to 1.
  std::int64_t samples = 0;
};

/// Scores every sample of `data` exactly once, shared between the ranks without padding, and
/// returns the same totals on all of them. A collective. `predict` runs without gradients, on at
/// most `batch_size` samples across the ranks, and must not itself be a collective.
Evaluation evaluate(const std::function<at::Tensor(const at::Tensor&)>& predict,
                    const TensorDataset& data, const Group& group, std::int64_t batch_size);

}  // namespace dtrain
