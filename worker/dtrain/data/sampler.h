#pragma once

#include <cstdint>

#include <ATen/core/Tensor.h>

namespace dtrain {

struct SamplerOptions {
  std::int64_t samples = 0;
  std::int64_t batch_size = 1;  ///< Of all ranks together.
  int rank = 0;
  int world_size = 1;
  bool shuffle = true;
  std::uint64_t seed = 0;
};

/// One rank's part of one global batch.
struct Shard {
  at::Tensor indices;           ///< int64, and empty if the batch has fewer samples than ranks.
  std::int64_t batch_size = 0;  ///< Of all ranks together; less than asked at an epoch's end.
  std::int64_t epoch = 0;       ///< Counts from 0.
  bool ends_epoch = false;
  /// Multiply the *sum* of this rank's sample losses by this. DDP's mean over the ranks is then
  /// the gradient of the mean over the global batch, however unevenly that is split.
  double loss_scale = 0;
};

/// Cuts each epoch into global batches, and each batch into a shard per rank. The batches depend
/// only on the seed and the epoch, never on the rank count, and no sample is dropped or repeated.
/// The order is that of PyTorch's DistributedSampler with the same seed.
class ShardedSampler {
 public:
  explicit ShardedSampler(const SamplerOptions& options);

  /// The same on every rank.
  std::int64_t steps_per_epoch() const;

  /// The next shard. After an epoch's last one the next epoch begins, in a new order.
  Shard next();

 private:
  SamplerOptions options_;
  std::int64_t step_ = 0;
  at::Tensor order_;
};

}  // namespace dtrain
