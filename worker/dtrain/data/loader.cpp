#include "dtrain/data/loader.h"

#include <c10/core/DeviceGuard.h>
#include <c10/core/thread_pool.h>

#include "dtrain/runtime/liveness.h"
#include "dtrain/runtime/threads.h"

namespace dtrain {
namespace {

Batch read_for(c10::Device device, const DataLoader::Fetch& fetch, const Shard& shard) {
  Batch batch = fetch(shard.indices, shard.epoch);
  if (device.is_cpu() || !batch.inputs.is_cpu()) return batch;
  const c10::DeviceGuard on_device(device);  // or a new thread would open a context on GPU 0
  return {batch.inputs.pin_memory(), batch.targets.pin_memory()};
}

}  // namespace

DataLoader::DataLoader(const Dataset& data, const LoaderOptions& options, const Group& group)
    : DataLoader([data](const at::Tensor& indices,
                        std::int64_t epoch) { return data.batch(indices, epoch); },
                 data.size(), options, group) {}

DataLoader::DataLoader(Fetch fetch, std::int64_t samples, const LoaderOptions& options,
                       const Group& group, std::function<at::Tensor(std::int64_t)> order)
    : fetch_(std::move(fetch)),
      device_(group.device()),
      sampler_({.samples = samples,
                .batch_size = options.batch_size,
                .rank = group.rank(),
                .world_size = group.size(),
                .shuffle = options.shuffle,
                .seed = options.seed,
                .drop_last = options.drop_last,
                .order = std::move(order)}) {
  if (options.workers > 0)
    workers_ = std::make_shared<c10::ThreadPool>(static_cast<int>(options.workers));
}

std::future<Batch> DataLoader::begin_reading(const Shard& shard) {
  const auto task =
      std::make_shared<std::packaged_task<Batch()>>([device = device_, fetch = fetch_, shard] {
        const detail::OneThread one_thread;
        return read_for(device, fetch, shard);
      });
  std::future<Batch> result = task->get_future();
  workers_->run([task] { (*task)(); });
  return result;
}

LoadedBatch DataLoader::next() {
  report_phase(Phase::kLoadingBatch);
  // Not beyond the epoch: a given order is drawn when its epoch begins.
  const std::int64_t left = steps_per_epoch() - (sampler_.position() % steps_per_epoch());
  while (workers_ && std::ssize(ahead_) < left && ahead_.size() <= 2 * workers_->size())
    ahead_.push_back(begin_reading(sampler_.at(sampler_.position() + std::ssize(ahead_))));

  const Shard shard = sampler_.next();
  std::future<Batch> reading;
  if (workers_) {
    reading = std::move(ahead_.front());
    ahead_.pop_front();
  }
  const Batch batch = workers_ ? reading.get() : read_for(device_, fetch_, shard);
  const auto on_device = [this](const at::Tensor& tensor) {
    return tensor.to(tensor.options().device(device_), /*non_blocking=*/!device_.is_cpu());
  };
  return {on_device(batch.inputs), on_device(batch.targets), shard,
          static_cast<double>(shard.indices.numel()) * shard.loss_scale};
}

void DataLoader::load_state_dict(const TensorMap& state) {
  sampler_.load_state_dict(state);
  ahead_.clear();
}

}  // namespace dtrain
