#pragma once

#include <memory>
#include <ranges>
#include <vector>

#include "dtrain/data/loader.h"

namespace dtrain {
namespace detail {

template <std::ranges::range Examples>
Batch collate(const Examples& examples) {
  std::vector<at::Tensor> inputs;
  std::vector<at::Tensor> targets;
  for (const auto& example : examples) {
    inputs.push_back(example.data);
    targets.push_back(example.target);
  }
  return {at::stack(inputs), at::stack(targets)};
}

template <class Example>
Batch collate(const Example& stacked) {
  return {stacked.data, stacked.target};
}

template <class Data>
DataLoader::Fetch fetch_from(Data dataset) {
  return [data = std::make_shared<Data>(std::move(dataset))](const at::Tensor& indices,
                                                             std::int64_t epoch) {
    if constexpr (std::derived_from<Data, Dataset>) {
      return data->batch(indices, epoch);
    } else {
      const auto* const first = indices.const_data_ptr<std::int64_t>();
      std::vector<std::size_t> wanted(first, first + indices.numel());
      if (!wanted.empty()) return collate(data->get_batch(wanted));
      // An empty shard must still have the samples' shape.
      const Batch one = collate(data->get_batch(std::vector<std::size_t>{0}));
      return Batch{one.inputs.narrow(0, 0, 0), one.targets.narrow(0, 0, 0)};
    }
  };
}

/// One pass of rank 0's sampler, on every rank.
template <class Sampler>
at::Tensor draw_order(Sampler& sampler, const Group& group) {
  std::vector<std::int64_t> order;
  if (group.rank() == 0) {
    sampler.reset();
    while (const auto some = sampler.next(1024))
      order.insert(order.end(), some->begin(), some->end());
  }
  order.resize(group.broadcast(order.size()));
  at::Tensor shared = at::tensor(order, at::kLong);
  group.broadcast(shared);
  return shared;
}

}  // namespace detail

/// A DataLoader for a dtrain::Dataset, or for a torch::data dataset of `Example<>`, stacked or not.
/// `options.batch_size` is the serial program's: the ranks share each batch.
template <class Data>
DataLoader auto_dataloader(Data dataset, const LoaderOptions& options,
                           const Group& group = world()) {
  const auto samples = static_cast<std::int64_t>(std::optional(dataset.size()).value());
  return {detail::fetch_from(std::move(dataset)), samples, options, group};
}

/// With the order that a serial torch::data sampler gives, such as a weighted one. Rank 0 runs it
/// and tells the others, so it needs no seed; this call and each epoch's first batch are
/// collectives.
template <class Data, class Sampler>
DataLoader auto_dataloader(Data dataset, Sampler&& sampler, const LoaderOptions& options,
                           const Group& group = world()) {
  static_assert(
      !requires { sampler.set_epoch(0); },
      "this sampler is distributed already; pass a serial one, or none");
  const auto shared = std::make_shared<std::decay_t<Sampler>>(std::forward<Sampler>(sampler));
  const at::Tensor first = detail::draw_order(*shared, group);
  return {
      detail::fetch_from(std::move(dataset)), first.numel(), options, group,
      [=](std::int64_t epoch) { return epoch == 0 ? first : detail::draw_order(*shared, group); }};
}

}  // namespace dtrain
