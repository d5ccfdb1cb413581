#pragma once

#include <deque>
#include <functional>
#include <future>
#include <iterator>
#include <memory>

#include "dtrain/data/dataset.h"
#include "dtrain/data/sampler.h"
#include "dtrain/distributed/group.h"

namespace c10 {
class ThreadPool;
}

namespace dtrain {

struct LoaderOptions {
  std::int64_t batch_size = 1;  ///< Of all ranks together.
  bool shuffle = true;
  std::uint64_t seed = 0;
  bool drop_last = false;
  std::int64_t workers = 0;  ///< Threads that prepare batches ahead. They read side by side.
};

/// This rank's part of a global batch, on its device.
struct LoadedBatch {
  at::Tensor data;
  at::Tensor target;
  Shard shard;
  /// Multiply the *mean* loss of this part by this, to make uneven parts exact. It is 1 for even
  /// ones.
  double weight = 1;
};

/// The same with named tensors.
struct LoadedTensors {
  TensorMap tensors;
  Shard shard;
  double weight = 1;
};

namespace detail {

/// Goes through what is left of a loader's epoch.
template <class Loader, class Loaded>
class EpochIterator {
 public:
  explicit EpochIterator(Loader& loader) : loader_(&loader), batch_(loader.next()) {}
  const Loaded& operator*() const { return batch_; }
  bool operator==(std::default_sentinel_t /*end*/) const { return loader_ == nullptr; }

  EpochIterator& operator++() {
    if (batch_.shard.ends_epoch) loader_ = nullptr;
    if (loader_ != nullptr) batch_ = loader_->next();
    return *this;
  }

 private:
  Loader* loader_;
  Loaded batch_;
};

}  // namespace detail

/// A ShardedSampler with the reading of its shards. Every rank gets the same number of batches.
/// For a GPU they go through pinned memory, and are copied without waiting.
class TensorLoader {
 public:
  using Fetch = std::function<TensorMap(const at::Tensor& indices, std::int64_t epoch)>;
  using Iterator = detail::EpochIterator<TensorLoader, LoadedTensors>;

  /// Resident data needs no workers, and gets none.
  TensorLoader(const Dataset& data, const LoaderOptions& options, const Group& group = world());

  /// `samples` and `order` are as in SamplerOptions.
  TensorLoader(Fetch fetch, std::int64_t samples, const LoaderOptions& options,
               const Group& group = world(), std::function<at::Tensor(std::int64_t)> order = {});

  std::int64_t steps_per_epoch() const { return sampler_.steps_per_epoch(); }

  /// The epoch of the next batch, from 0.
  std::int64_t epoch() const { return sampler_.position() / steps_per_epoch(); }

  /// After an epoch's last batch the next epoch begins. Rethrows what reading this batch threw.
  LoadedTensors next();

  /// A range-for goes through what is left of the current epoch.
  Iterator begin() { return Iterator(*this); }
  static std::default_sentinel_t end() { return {}; }

  TensorMap state_dict() const { return sampler_.state_dict(); }
  void load_state_dict(const TensorMap& state);

 private:
  std::future<TensorMap> begin_reading(const Shard& shard);

  Fetch fetch_;
  c10::Device device_;
  ShardedSampler sampler_;
  std::deque<std::future<TensorMap>> ahead_;
  std::shared_ptr<c10::ThreadPool> workers_;
};

/// A TensorLoader for inputs and their targets.
class DataLoader : private TensorLoader {
 public:
  using Fetch = std::function<Batch(const at::Tensor& indices, std::int64_t epoch)>;
  using Iterator = detail::EpochIterator<DataLoader, LoadedBatch>;

  DataLoader(const Dataset& data, const LoaderOptions& options, const Group& group = world())
      : TensorLoader(data, options, group) {}
  DataLoader(Fetch fetch, std::int64_t samples, const LoaderOptions& options,
             const Group& group = world(), std::function<at::Tensor(std::int64_t)> order = {});

  LoadedBatch next();
  Iterator begin() { return Iterator(*this); }

  using TensorLoader::end;
  using TensorLoader::epoch;
  using TensorLoader::load_state_dict;
  using TensorLoader::state_dict;
  using TensorLoader::steps_per_epoch;
};

}  // namespace dtrain
