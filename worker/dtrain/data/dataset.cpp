#include "dtrain/data/dataset.h"

#include "dtrain/data/generated.h"
#include "dtrain/data/idx.h"
#include "dtrain/error.h"

namespace dtrain {

TensorDataset::TensorDataset(at::Tensor inputs, const at::Tensor& targets)
    : inputs_(std::move(inputs)), targets_(targets) {
  if (inputs_.dim() < 1 || targets_.dim() != 1 || inputs_.size(0) != targets_.size(0)) {
    throw InputError("a TensorDataset needs one target for each row of its inputs");
  }
}

Batch TensorDataset::batch(const at::Tensor& indices) const {
  const at::Tensor inputs = inputs_.index_select(0, indices).to(at::kFloat);
  if (inputs_.scalar_type() == at::kByte) inputs.div_(255);
  return {inputs, targets_.index_select(0, indices).to(at::kLong)};
}

DataSplits load_data(const DataConfig& config) {
  switch (config.format) {
    case DataFormat::kGenerated:
      return generate_data(config.train_samples, config.test_samples);
    case DataFormat::kIdx:
      break;
  }
  return load_idx_folder(config.path);
}

}  // namespace dtrain
