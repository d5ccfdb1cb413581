#include <ATen/ATen.h>

#include "dtrain/data/fingerprint.h"
#include "dtrain/data/readers.h"
#include "dtrain/formats/array.h"
#include "dtrain/text.h"

namespace dtrain::detail {
namespace {

/// Images get their channels first.
at::Tensor as_samples(const StoredArray& stored) {
  constexpr std::int64_t kMostChannels = 4;
  const at::Tensor& inputs = stored.values;
  if (inputs.dim() < 2 || inputs.numel() == 0)
    formats::refuse(
        stored.file,
        c10::str("should hold images or rows of numbers, but has the shape ", inputs.sizes()));
  if (inputs.dim() == 3) return inputs.unsqueeze(1);
  const bool are_last =
      inputs.dim() == 4 && inputs.size(3) <= kMostChannels && inputs.size(1) > kMostChannels;
  return are_last ? inputs.permute({0, 3, 1, 2}) : inputs;
}

at::Tensor as_targets(const LabelledArrays& part, bool has_classes) {
  constexpr std::int64_t kMostClasses = 1'000'000;
  const fs::path& file = part.labels.file;
  at::Tensor labels = part.labels.values;
  if (labels.dim() == 2 && labels.size(1) == 1) labels = labels.squeeze(1);
  if (labels.dim() != 1 && (has_classes || labels.dim() != 2 || labels.size(1) == 0))
    formats::refuse(
        file, c10::str("should hold labels, one number each, but has the shape ", labels.sizes()));
  if (labels.size(0) != part.inputs.values.size(0)) {
    formats::refuse(file, strf("has {}, but {} has {}", count_of(labels.size(0), "label"),
                               printable(part.inputs.file.filename().native()),
                               count_of(part.inputs.values.size(0), "image")));
  }
  at::Tensor targets = labels.to(has_classes ? at::kLong : at::kDouble);
  const at::Tensor is_wrong = has_classes
                                  ? targets.ne(labels) | targets.lt(0) | targets.ge(kMostClasses)
                                  : targets.isfinite().logical_not();
  if (const at::Tensor wrong = is_wrong.nonzero(); wrong.numel() > 0) {
    formats::refuse(
        file,
        strf("has the label {} at index {}; {}", labels.masked_select(is_wrong)[0].item<double>(),
             wrong[0][0].item<std::int64_t>(),
             has_classes ? "labels are whole numbers from 0, unless loss.name is mse"
                         : "targets must be finite"));
  }
  return targets;
}

}  // namespace

void check_like_training(const fs::path& file, const std::vector<std::int64_t>& shape,
                         const std::string& type, const DataDescription& description,
                         std::vector<std::string>& warnings) {
  if (shape != description.sample_shape) {
    formats::refuse(file,
                    strf("has images of the shape {}, but the training images are {}",
                         formats::describe(shape), formats::describe(description.sample_shape)));
  }
  if (type == description.input_type) return;
  const bool is_one_scaled = type == "uint8" || description.input_type == "uint8";
  warnings.push_back(strf("{} holds {}, but the training data is {}{}; save both in one type",
                          shown_path(file), type, description.input_type,
                          is_one_scaled ? ", and only uint8 is divided by 255" : ""));
}

TaskData parts_from_arrays(const LabelledArrays& train,
                           const std::optional<LabelledArrays>& validation,
                           const std::optional<LabelledArrays>& test, bool has_classes) {
  DataDescription description{as_samples(train.inputs).sizes().slice(1).vec(), train.inputs.type};
  std::vector<std::string> warnings;
  const auto read = [&](const std::optional<LabelledArrays>& part) -> std::optional<Dataset> {
    if (!part) return std::nullopt;
    const at::Tensor inputs = as_samples(part->inputs);
    const at::Tensor targets = as_targets(*part, has_classes);
    check_like_training(part->inputs.file, inputs.sizes().slice(1).vec(), part->inputs.type,
                        description, warnings);
    const std::int64_t outputs =
        has_classes ? targets.max().item<std::int64_t>() + 1 : targets[0].numel();
    if (!has_classes && description.outputs > 0 && outputs != description.outputs)
      formats::refuse(part->labels.file,
                      strf("has {} for each sample, but the training data has {}",
                           count_of(outputs, "target"), description.outputs));
    description.outputs = std::max(description.outputs, outputs);
    return identified_dataset(inputs, targets);
  };
  return {*read(train), read(validation), read(test), description, warnings};
}

Samples read_array(const fs::path& file, const DataDescription& description) {
  const std::string suffix = to_lower(file.extension().native());
  StoredArray stored{file};
  if (suffix == ".bin") {
    stored.values = read_cifar_records(file).slice(1, 1).unflatten(1, {3, 32, 32});
  } else if (contains(to_lower(file.filename().native()), "idx")) {
    stored.values = read_idx(file);
  } else {
    stored = read_npy(file);
  }
  const at::Tensor inputs = as_samples(stored);
  Samples samples{Dataset::from_tensors({{kInputs, inputs}}).with({})};
  check_like_training(file, inputs.sizes().slice(1).vec(), stored.type, description,
                      samples.warnings);
  return samples;
}

}  // namespace dtrain::detail
