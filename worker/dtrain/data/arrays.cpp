#include <ATen/ATen.h>

#include "dtrain/data/fingerprint.h"
#include "dtrain/data/readers.h"
#include "dtrain/formats/array.h"
#include "dtrain/text.h"

namespace dtrain::detail {
namespace {

at::Tensor channels_first(const at::Tensor& inputs) {
  constexpr std::int64_t kMostChannels = 4;
  if (inputs.dim() == 3) return inputs.unsqueeze(1);
  const bool are_last =
      inputs.dim() == 4 && inputs.size(3) <= kMostChannels && inputs.size(1) > kMostChannels;
  return are_last ? inputs.permute({0, 3, 1, 2}) : inputs;
}

/// Returns the number of classes.
std::int64_t check_and_tidy(LabelledArrays& split) {
  constexpr std::int64_t kMostClasses = 1'000'000;
  auto& [input_file, inputs, label_file, labels] = split;
  if (inputs.dim() < 2 || inputs.numel() == 0)
    formats::refuse(
        input_file,
        c10::str("should hold images or rows of numbers, but has the shape ", inputs.sizes()));
  if (labels.dim() == 2 && labels.size(1) == 1) labels = labels.squeeze(1);
  if (labels.dim() != 1)
    formats::refuse(label_file, c10::str("should hold labels, one number each, but has the shape ",
                                         labels.sizes()));
  if (labels.size(0) != inputs.size(0)) {
    formats::refuse(label_file, strf("has {}, but {} has {}", count_of(labels.size(0), "label"),
                                     printable(input_file.filename().native()),
                                     count_of(inputs.size(0), "image")));
  }
  const at::Tensor whole = labels.to(at::kLong);
  const at::Tensor wrong = (whole.ne(labels) | whole.lt(0) | whole.ge(kMostClasses)).nonzero();
  if (wrong.numel() > 0) {
    formats::refuse(label_file,
                    strf("has the label {} at index {}; labels are whole numbers from 0",
                         labels[wrong[0][0]].item<double>(), wrong[0].item<std::int64_t>()));
  }
  inputs = channels_first(inputs);
  labels = whole;
  return labels.max().item<std::int64_t>() + 1;
}

}  // namespace

DataSplits splits_from_arrays(LabelledArrays train, LabelledArrays test) {
  const std::int64_t train_classes = check_and_tidy(train);
  const std::int64_t test_classes = check_and_tidy(test);
  if (train.inputs.sizes().slice(1) != test.inputs.sizes().slice(1)) {
    formats::refuse(test.input_file,
                    c10::str("has images of the shape ", test.inputs.sizes().slice(1),
                             ", but the training images are ", train.inputs.sizes().slice(1)));
  }
  return {identified_dataset(train.inputs, train.labels),
          identified_dataset(test.inputs, test.labels), std::max(train_classes, test_classes)};
}

}  // namespace dtrain::detail
