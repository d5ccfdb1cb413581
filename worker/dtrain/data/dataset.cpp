#include "dtrain/data/dataset.h"

#include <ATen/ATen.h>

#include "dtrain/data/generated.h"
#include "dtrain/data/readers.h"
#include "dtrain/error.h"
#include "dtrain/runtime/threads.h"

namespace dtrain {
namespace {

std::int64_t count_rows(const at::Tensor& inputs, const at::Tensor& targets) {
  if (inputs.dim() < 1 || targets.dim() != 1 || inputs.size(0) != targets.size(0))
    throw InputError("a TensorDataset needs one target for each row of its inputs");
  return inputs.size(0);
}

}  // namespace

Dataset::Dataset(std::int64_t size, std::vector<std::int64_t> sample_shape, Reader reader)
    : size_(size), stored_shape_(std::move(sample_shape)), reader_(std::move(reader)) {}

std::vector<std::int64_t> Dataset::sample_shape() const {
  return transform_.shape_from(stored_shape_);
}

Batch Dataset::batch(const at::Tensor& indices, std::int64_t epoch) const {
  const Batch stored = reader_(indices);
  return {transform_.apply(stored.inputs, indices, epoch), stored.targets.to(at::kLong)};
}

Dataset Dataset::subset(const at::Tensor& indices) const {
  Dataset part = *this;
  part.size_ = indices.numel();
  part.reader_ = [reader = reader_, indices](const at::Tensor& wanted) {
    return reader(indices.index_select(0, wanted));
  };
  return part;
}

Dataset Dataset::with(Transform transform) const {
  transform.check_fits(stored_shape_);
  Dataset transformed = *this;
  transformed.transform_ = std::move(transform);
  return transformed;
}

Dataset Dataset::identified_as(DataIdentity identity) const {
  Dataset identified = *this;
  identified.identity_ = std::make_shared<const DataIdentity>(std::move(identity));
  return identified;
}

TensorDataset::TensorDataset(const at::Tensor& inputs, const at::Tensor& targets)
    : Dataset(count_rows(inputs, targets), inputs.sizes().slice(inputs.dim() > 0 ? 1 : 0).vec(),
              [inputs, targets](const at::Tensor& indices) {
                // index_select is faster, but would first copy all of a strided tensor.
                return Batch{inputs.is_contiguous() ? inputs.index_select(0, indices)
                                                    : inputs.index({indices}),
                             targets.index_select(0, indices)};
              }) {}

DataSplits load_data(const DataConfig& config) {
  const detail::OneThread one_thread;
  switch (config.format) {
    case DataFormat::kGenerated:
      return generate_data(config.train_samples, config.test_samples);
    case DataFormat::kCifar10:
      return load_cifar10(config.path);
    case DataFormat::kImageFolder:
      return load_image_folder(config.path, config.channels, config.resize);
    case DataFormat::kNpy:
      return load_npy_folder(config.path);
    case DataFormat::kIdx:
      break;
  }
  return load_idx_folder(config.path);
}

}  // namespace dtrain
