#include "dtrain/data/sampler.h"

#include <ATen/ATen.h>
#include <ATen/CPUGeneratorImpl.h>

#include "dtrain/error.h"
#include "dtrain/text.h"

namespace dtrain {

ShardedSampler::ShardedSampler(const SamplerOptions& options) : options_(options) {
  if (options.samples < 1 || options.batch_size < 1 || options.rank < 0 ||
      options.rank >= options.world_size) {
    throw InputError(strf("cannot sample batches of {} from {} for rank {} of {}",
                          options.batch_size, count_of(options.samples, "sample"), options.rank,
                          options.world_size));
  }
}

std::int64_t ShardedSampler::steps_per_epoch() const {
  return ((options_.samples - 1) / options_.batch_size) + 1;
}

Shard ShardedSampler::next() {
  const std::int64_t epoch = step_ / steps_per_epoch();
  const std::int64_t begin = step_ % steps_per_epoch() * options_.batch_size;
  const std::int64_t end = std::min(begin + options_.batch_size, options_.samples);
  ++step_;
  if (begin == 0) {
    const auto generator =
        at::detail::createCPUGenerator(options_.seed + static_cast<std::uint64_t>(epoch));
    order_ = options_.shuffle ? at::randperm(options_.samples, generator, at::kLong)
                              : at::arange(options_.samples, at::kLong);
  }
  return {.indices = order_.slice(0, begin + options_.rank, end, options_.world_size).contiguous(),
          .batch_size = end - begin,
          .epoch = epoch,
          .ends_epoch = end == options_.samples,
          .loss_scale = options_.world_size / static_cast<double>(end - begin)};
}

}  // namespace dtrain
