#include "dtrain/data/loader.h"

#include <c10/core/DeviceGuard.h>
#include <c10/core/thread_pool.h>

#include "dtrain/runtime/liveness.h"
#include "dtrain/runtime/threads.h"

namespace dtrain {
namespace {

TensorMap read_for(c10::Device device, const TensorLoader::Fetch& fetch, const Shard& shard) {
  TensorMap batch = fetch(shard.indices, shard.epoch);
  if (device.is_cpu()) return batch;
  const c10::DeviceGuard on_device(device);  // or a new thread would open a context on GPU 0
  for (auto& [name, tensor] : batch) {
    if (tensor.is_cpu()) tensor = tensor.pin_memory();
  }
  return batch;
}

LoaderOptions options_for(const Dataset& data, LoaderOptions options) {
  if (data.is_resident()) options.workers = 0;
  return options;
}

}  // namespace

TensorLoader::TensorLoader(const Dataset& data, const LoaderOptions& options, const Group& group)
    : TensorLoader([data](const at::Tensor& indices,
                          std::int64_t epoch) { return data.tensors(indices, epoch); },
                   data.size(), options_for(data, options), group) {}

TensorLoader::TensorLoader(Fetch fetch, std::int64_t samples, const LoaderOptions& options,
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

std::future<TensorMap> TensorLoader::begin_reading(const Shard& shard) {
  const auto task =
      std::make_shared<std::packaged_task<TensorMap()>>([device = device_, fetch = fetch_, shard] {
        const detail::OneThread one_thread;
        return read_for(device, fetch, shard);
      });
  std::future<TensorMap> result = task->get_future();
  workers_->run([task] { (*task)(); });
  return result;
}

LoadedTensors TensorLoader::next() {
  report_phase(Phase::kLoadingBatch);
  // Not beyond the epoch: a given order is drawn when its epoch begins.
  const std::int64_t left = steps_per_epoch() - (sampler_.position() % steps_per_epoch());
  while (workers_ && std::ssize(ahead_) < left && ahead_.size() <= 2 * workers_->size())
    ahead_.push_back(begin_reading(sampler_.at(sampler_.position() + std::ssize(ahead_))));

  const Shard shard = sampler_.next();
  std::future<TensorMap> reading;
  if (workers_) {
    reading = std::move(ahead_.front());
    ahead_.pop_front();
  }
  TensorMap batch = workers_ ? reading.get() : read_for(device_, fetch_, shard);
  for (auto& entry : batch) entry.second = send_to(device_, entry.second);
  return {std::move(batch), shard, static_cast<double>(shard.indices.numel()) * shard.loss_scale};
}

void TensorLoader::load_state_dict(const TensorMap& state) {
  sampler_.load_state_dict(state);
  ahead_.clear();
}

DataLoader::DataLoader(Fetch fetch, std::int64_t samples, const LoaderOptions& options,
                       const Group& group, std::function<at::Tensor(std::int64_t)> order)
    : TensorLoader(
          [fetch = std::move(fetch)](const at::Tensor& indices, std::int64_t epoch) {
            const Batch batch = fetch(indices, epoch);
            return TensorMap{{kInputs, batch.inputs}, {kTargets, batch.targets}};
          },
          samples, options, group, std::move(order)) {}

LoadedBatch DataLoader::next() {
  LoadedTensors batch = TensorLoader::next();
  return {batch.tensors[kInputs], batch.tensors[kTargets], batch.shard, batch.weight};
}

}  // namespace dtrain
