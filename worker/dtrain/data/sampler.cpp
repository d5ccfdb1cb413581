#include "dtrain/data/sampler.h"

#include <ATen/CPUGeneratorImpl.h>

#include "dtrain/error.h"
#include "dtrain/text.h"

namespace dtrain {
namespace {

at::Tensor order_of(const SamplerOptions& options, std::int64_t epoch) {
  if (!options.order) {
    const auto generator =
        at::detail::createCPUGenerator(options.seed + static_cast<std::uint64_t>(epoch));
    return options.shuffle ? at::randperm(options.samples, generator, at::kLong)
                           : at::arange(options.samples, at::kLong);
  }
  at::Tensor order = options.order(epoch);
  if (order.numel() == options.samples) return order;
  throw InputError(
      strf("the sampler gave {} in epoch {}, but {} before; every epoch must be as long",
           count_of(order.numel(), "sample"), epoch, options.samples));
}

}  // namespace

ShardedSampler::ShardedSampler(SamplerOptions options) : options_(std::move(options)) {
  if (options_.samples < 1 || options_.batch_size < 1 || options_.rank < 0 ||
      options_.rank >= options_.world_size || steps_per_epoch() == 0) {
    throw InputError(strf("cannot sample {}batches of {} from {} for rank {} of {}",
                          options_.drop_last ? "whole " : "", options_.batch_size,
                          count_of(options_.samples, "sample"), options_.rank,
                          options_.world_size));
  }
}

std::int64_t ShardedSampler::steps_per_epoch() const {
  return (options_.samples + (options_.drop_last ? 0 : options_.batch_size - 1)) /
         options_.batch_size;
}

Shard ShardedSampler::at(std::int64_t position) {
  const std::int64_t epoch = position / steps_per_epoch();
  const std::int64_t begin = position % steps_per_epoch() * options_.batch_size;
  const std::int64_t end = std::min(begin + options_.batch_size, options_.samples);
  if (epoch != ordered_epoch_) order_ = order_of(options_, epoch);
  ordered_epoch_ = epoch;
  return {.indices = order_.slice(0, begin + options_.rank, end, options_.world_size).contiguous(),
          .batch_size = end - begin,
          .epoch = epoch,
          .ends_epoch = (position + 1) % steps_per_epoch() == 0,
          .loss_scale = options_.world_size / static_cast<double>(end - begin)};
}

TensorMap ShardedSampler::state_dict() const {
  TensorMap state{{"position", at::scalar_tensor(position_, at::kLong)},
                  {"sizes", at::tensor({options_.samples, options_.batch_size}, at::kLong)}};
  if (options_.order && position_ / steps_per_epoch() == ordered_epoch_) state["order"] = order_;
  return state;
}

void ShardedSampler::load_state_dict(const TensorMap& state) {
  const auto samples = state.at("sizes")[0].item<std::int64_t>();
  const auto batch_size = state.at("sizes")[1].item<std::int64_t>();
  if (samples != options_.samples || batch_size != options_.batch_size) {
    throw InputError(
        strf("the run went through {} in batches of {}, and now there are {} in batches of {}",
             count_of(samples, "sample"), batch_size, options_.samples, options_.batch_size));
  }
  position_ = state.at("position").item<std::int64_t>();
  ordered_epoch_ = state.contains("order") ? position_ / steps_per_epoch() : -1;
  if (state.contains("order")) order_ = state.at("order").clone();
}

}  // namespace dtrain
