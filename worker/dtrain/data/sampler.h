#pragma once

#include <cstdint>
#include <functional>

#include "dtrain/tensors.h"

namespace dtrain {

struct SamplerOptions {
  std::int64_t samples = 0;
  std::int64_t batch_size = 1;  ///< Of all ranks together.
  int rank = 0;
  int world_size = 1;
  bool shuffle = true;
  std::uint64_t seed = 0;
  bool drop_last = false;
  /// In place of shuffling: an epoch's `samples` indices, the same on every rank.
  std::function<at::Tensor(std::int64_t epoch)> order;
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
/// only on the seed and the epoch, never on the rank count, and no sample is padded in. The order
/// is that of PyTorch's DistributedSampler with the same seed.
class ShardedSampler {
 public:
  explicit ShardedSampler(SamplerOptions options);

  /// The same on every rank.
  std::int64_t steps_per_epoch() const;

  /// How many shards `next` has given.
  std::int64_t position() const { return position_; }

  /// The next shard. After an epoch's last one the next epoch begins, in a new order.
  Shard next() { return at(position_++); }

  /// The shard that `next` gives at `position`.
  Shard at(std::int64_t position);

  /// The position, which means the same on any number of ranks, and an order that was given.
  TensorMap state_dict() const;
  void load_state_dict(const TensorMap& state);

 private:
  SamplerOptions options_;
  std::int64_t position_ = 0;
  std::int64_t ordered_epoch_ = -1;
  at::Tensor order_;
};

}  // namespace dtrain
