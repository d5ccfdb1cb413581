#include "dtrain/data/dataset.h"

#include <ATen/ATen.h>

#include "dtrain/error.h"
#include "dtrain/runtime/liveness.h"
#include "dtrain/text.h"

namespace dtrain {
namespace {

bool are_whole_numbers(const at::Tensor& values) {
  return !values.is_floating_point() || values.frac().eq(0).all().item<bool>();
}

TensorMap paired(const at::Tensor& inputs, const at::Tensor& targets) {
  if (inputs.dim() < 1 || targets.dim() < 1 || inputs.size(0) != targets.size(0))
    throw InputError("a TensorDataset needs one target for each row of its inputs");
  const bool are_classes = targets.dim() == 1 && !targets.is_floating_point();
  return {{kInputs, inputs}, {kTargets, are_classes ? targets.to(at::kLong) : targets}};
}

Dataset::TensorReader reader_of_rows(TensorMap tensors) {
  return [tensors = std::move(tensors)](const at::Tensor& indices) {
    const at::Tensor wanted = send_to(tensors.begin()->second.device(), indices);
    TensorMap rows;
    // index_select is faster, but would first copy all of a strided tensor.
    for (const auto& [name, all] : tensors)
      rows[name] = all.is_contiguous() ? all.index_select(0, wanted) : all.index({wanted});
    return rows;
  };
}

}  // namespace

Dataset::Dataset(std::int64_t size, std::vector<std::int64_t> sample_shape, Reader reader)
    : size_(size), stored_shape_(std::move(sample_shape)), transform_(Transform{}) {
  reader_ = [reader = std::move(reader)](const at::Tensor& indices) {
    const Batch batch = reader(indices);
    if (!are_whole_numbers(batch.targets)) {
      throw InputError(
          "a Dataset's Reader gave targets that are not class indices; to keep them as they are, "
          "use Dataset::from_reader");
    }
    return TensorMap{{kInputs, batch.inputs}, {kTargets, batch.targets.to(at::kLong)}};
  };
}

Dataset Dataset::from_reader(std::int64_t size, std::vector<std::int64_t> sample_shape,
                             TensorReader reader, at::Tensor all_targets) {
  Dataset data;
  data.size_ = size;
  data.stored_shape_ = std::move(sample_shape);
  data.reader_ = std::move(reader);
  data.targets_ = std::move(all_targets);
  return data;
}

Dataset Dataset::from_tensors(const TensorMap& tensors) {
  if (tensors.empty()) throw InputError("a Dataset needs at least one tensor");
  const auto& [first_name, first] =
      tensors.contains(kInputs) ? *tensors.find(kInputs) : *tensors.begin();
  for (const auto& [name, tensor] : tensors) {
    if (first.dim() > 0 && tensor.dim() > 0 && tensor.size(0) == first.size(0)) continue;
    throw InputError(c10::str("a Dataset's tensors need a row for each sample, but ",
                              in_quotes(name), " has the shape ", tensor.sizes(), " and ",
                              in_quotes(first_name), " ", first.sizes()));
  }
  Dataset data = from_reader(first.size(0), first.sizes().slice(1).vec(), reader_of_rows(tensors),
                             tensors.contains(kTargets) ? tensors.at(kTargets) : at::Tensor());
  data.holds_tensors_ = true;
  return data;
}

std::vector<std::int64_t> Dataset::sample_shape() const {
  return transform_ ? transform_->shape_from(stored_shape_) : stored_shape_;
}

TensorMap Dataset::tensors(const at::Tensor& indices, std::int64_t epoch) const {
  TensorMap batch = reader_(indices);
  if (const auto inputs = batch.find(kInputs); transform_ && inputs != batch.end()) {
    at::Tensor& x = inputs->second;
    x = is_resident_ || !x.is_cpu() ? transform_->apply_by_operators(x, indices, epoch)
                                    : transform_->apply(x, indices, epoch);
  }
  return batch;
}

Batch Dataset::batch(const at::Tensor& indices, std::int64_t epoch) const {
  TensorMap named = tensors(indices, epoch);
  return {named[kInputs], named[kTargets]};
}

TensorMap Dataset::read_all(c10::Device device) const {
  constexpr std::int64_t kBytesAtOnce = 16 << 20;
  const std::int64_t step = 1 + (kBytesAtOnce * size_ / std::max<std::int64_t>(stored_bytes(), 1));
  TensorMap all;
  for (std::int64_t first = 0; first < size_; first += step) {
    for (const auto& [name, rows] : reader_(at::arange(first, std::min(first + step, size_)))) {
      std::vector<std::int64_t> shape = rows.sizes().vec();
      shape[0] = size_;
      if (first == 0) all[name] = at::empty(shape, rows.options().device(device));
      all[name].narrow(0, first, rows.size(0)).copy_(rows);
    }
    report_alive();
  }
  return all;
}

std::int64_t Dataset::stored_bytes() const {
  std::size_t bytes = 0;
  for (const auto& entry : reader_(at::arange(std::min<std::int64_t>(size_, 1))))
    bytes += entry.second.nbytes();
  return static_cast<std::int64_t>(bytes) * size_;
}

at::Tensor Dataset::targets() const {
  if (targets_.defined()) return targets_;
  std::vector<at::Tensor> parts;
  for (const at::Tensor& some : at::arange(size_).split(256)) {
    parts.push_back(reader_(some)[kTargets]);
    if (!parts.back().defined())
      throw InputError(strf("the data has no tensor named {}", kTargets));
  }
  return at::cat(parts).cpu();
}

Dataset Dataset::subset(const at::Tensor& indices) const {
  Dataset part = *this;
  part.size_ = indices.numel();
  part.reader_ = [reader = reader_, indices](const at::Tensor& wanted) {
    return reader(indices.index_select(0, wanted));
  };
  if (targets_.defined()) part.targets_ = targets_.index({indices});
  return part;
}

Dataset Dataset::with(Transform transform) const {
  transform.check_fits(stored_shape_);
  Dataset transformed = *this;
  transformed.transform_ = std::move(transform);
  return transformed;
}

Dataset Dataset::converted(const std::string& name,
                           std::function<at::Tensor(const at::Tensor&)> convert) const {
  Dataset result = *this;
  result.reader_ = [reader = reader_, name,
                    convert = std::move(convert)](const at::Tensor& indices) {
    TensorMap batch = reader(indices);
    if (batch.contains(name)) batch[name] = convert(batch[name]);
    return batch;
  };
  if (name == kTargets) result.targets_ = at::Tensor();
  if (name == kInputs)
    result.stored_shape_ = result.reader_(at::arange(0))[name].sizes().slice(1).vec();
  return result;
}

Dataset Dataset::resident_on(c10::Device device) const {
  Dataset resident = *this;
  resident.reader_ = reader_of_rows(read_all(device));
  resident.is_resident_ = true;
  return resident;
}

Dataset Dataset::identified_as(DataIdentity identity) const {
  Dataset identified = *this;
  identified.identity_ = std::make_shared<const DataIdentity>(std::move(identity));
  return identified;
}

TensorDataset::TensorDataset(const at::Tensor& inputs, const at::Tensor& targets)
    : Dataset(from_tensors(paired(inputs, targets)).with({})) {}

}  // namespace dtrain
