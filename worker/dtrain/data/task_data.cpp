#include "dtrain/data/task_data.h"

#include <cmath>

#include <ATen/CPUGeneratorImpl.h>

#include "dtrain/config/scalar.h"
#include "dtrain/data/generated.h"
#include "dtrain/data/readers.h"
#include "dtrain/error.h"
#include "dtrain/formats/array.h"
#include "dtrain/formats/image.h"
#include "dtrain/log/logger.h"
#include "dtrain/runtime/threads.h"
#include "dtrain/text.h"

namespace dtrain {
namespace {

at::Tensor shuffled_indices(const Dataset& data, const Config& config) {
  const auto generator = at::detail::createCPUGenerator(static_cast<std::uint64_t>(config.seed));
  return at::randperm(data.size(), generator, at::kLong);
}

/// Takes a share of `train`, or so many samples. Each class gives its part and keeps a sample.
Dataset split_off(TaskData& data, double amount, const char* key, const Config& config) {
  Dataset& train = data.train;
  const auto count = std::max<std::int64_t>(
      std::llround(amount < 1 ? amount * static_cast<double>(train.size()) : amount), 1);
  if (count >= train.size()) {
    throw InputError(
        strf("'{}' takes {} of the {} that there are to train on; lower it, or add data", key,
             count, count_of(train.size(), "sample")));
  }
  at::Tensor candidates = shuffled_indices(train, config);
  if (config.has_classes() && data.description.outputs > 0) {
    const auto [labels, order] =
        train.targets().index({candidates}).sort(/*stable=*/true, 0, false);
    const at::Tensor spare = candidates.index({order}).masked_select(labels.eq(labels.roll(1)));
    if (spare.numel() >= count) candidates = spare;
  }
  const at::Tensor spaced =
      ((at::arange(count) * 2 + 1) * candidates.numel()).div(2 * count, "floor");
  const at::Tensor is_taken =
      at::zeros({train.size()}, at::kBool).index_fill_(0, candidates.index({spaced}), true);
  Dataset taken = train.subset(is_taken.nonzero().flatten());
  train = train.subset(is_taken.logical_not().nonzero().flatten());
  return taken;
}

TaskData read_parts(const Config& config) {
  const DataConfig& data = config.data;
  switch (data.format) {
    case DataFormat::kImageFolder:
      return detail::read_picture_parts(data);
    case DataFormat::kNpy:
      return detail::read_npy_parts(data, config.has_classes());
    case DataFormat::kCsv:
      return detail::read_table_parts(data, config.has_classes());
    case DataFormat::kTokens:
      return detail::read_token_parts(data, config.model.vocabulary);
    case DataFormat::kGenerated:
      return detail::as_task_data(generate_data(data.train_samples, data.test_samples));
    case DataFormat::kCifar10:
      return detail::as_task_data(load_cifar10(data.path));
    case DataFormat::kIdx:
      break;
  }
  return detail::as_task_data(load_idx_folder(data.path));
}

detail::Samples read_test_part(const fs::path& folder, Config config,
                               const DataDescription& description) {
  config.data.path = folder;
  config.data.validation.clear();
  if (config.data.format == DataFormat::kGenerated) config.data.format = DataFormat::kNpy;
  TaskData data = read_parts(config);
  const Dataset part = data.test.value_or(data.train);
  detail::check_like_training(folder, part.sample_shape(), data.description.input_type, description,
                              data.warnings);
  if (config.has_classes() ? data.description.outputs > description.outputs
                           : data.description.outputs != description.outputs) {
    formats::refuse(folder, strf("needs {} outputs, but the model has {}", data.description.outputs,
                                 description.outputs));
  }
  return {part, {}, data.warnings};
}

}  // namespace

TaskData load_task_data(const Config& config) {
  const detail::OneThread one_thread;
  return detail::split_by_seed(read_parts(config), config);
}

DataSplits load_data(const DataConfig& config) {
  Config whole{.data = config};
  whole.data.validation.clear();
  if (config.format == DataFormat::kTokens) throw InputError("tokens are read by load_task_data");
  TaskData data = load_task_data(whole);
  if (is_main_rank()) std::ranges::for_each(data.warnings, log_warning<std::string>);
  const detail::OneThread one_thread;
  data.description = detail::measured_description(data, whole);
  return {detail::standardised(data.train, data.description),
          detail::standardised(*data.test, data.description), data.description.outputs};
}

namespace detail {

TaskData as_task_data(const DataSplits& splits) {
  return {.train = splits.train,
          .test = splits.test,
          .description = {.sample_shape = splits.train.with({}).sample_shape(),
                          .input_type = "uint8",
                          .outputs = splits.classes,
                          .class_names = splits.train.identity().class_names}};
}

TaskData split_by_seed(TaskData data, const Config& config) {
  // Folds are their own test parts.
  if (!data.test && !config.folds)
    data.test = split_off(data, config.data.test_share, "data.test_share", config);
  if (data.validation) return data;
  if (const std::string part = validation_part(config.data); !part.empty()) {
    throw InputError(
        strf("'data.validation' is {}, but {} has no such part; name one that it has, or "
             "give a share of the training data, such as 0.1",
             in_quotes(part), in_quotes(shown_path(config.data.path))));
  }
  if (const double amount = config::parse_number(config.data.validation).value_or(0); amount > 0)
    data.validation = split_off(data, amount, "data.validation", config);
  return data;
}

TaskData hold_out_fold(TaskData data, const Config& config, std::int64_t fold) {
  std::vector<at::Tensor> parts = shuffled_indices(data.train, config).tensor_split(*config.folds);
  data.test = data.train.subset(parts.at(fold));
  parts.erase(parts.begin() + fold);
  data.train = data.train.subset(at::cat(parts));
  return data;
}

DataDescription measured_description(const TaskData& data, const Config& config) {
  DataDescription description = data.description;
  if (config.loss.name == LossName::kMse) description.targets.resize(description.outputs);
  measure_columns(description, data.train);
  description.fingerprint = data.train.identity().fingerprint;
  return description;
}

Samples read_samples(const fs::path& path, const Config& config, const DataDescription& description,
                     Targets targets) {
  std::error_code ignored;
  if (!fs::exists(path, ignored)) formats::refuse(path, "does not exist");
  const bool is_folder = fs::is_directory(path, ignored);
  const DataFormat format = config.data.format;
  if (is_folder && (format == DataFormat::kCsv || format == DataFormat::kTokens))
    formats::refuse(path, "is a folder; name one file");
  if (format == DataFormat::kCsv) return read_table(path, config.data, description, targets);
  if (format == DataFormat::kTokens) return read_tokens(path, config.data, description, targets);
  if (targets == Targets::kIgnored) {
    return is_folder || formats::names_a_picture(path) ? read_pictures(path, description, targets)
                                                       : read_array(path, description);
  }
  if (!is_folder)
    formats::refuse(path, "has no labels; name a folder like the one that was trained on");
  return format == DataFormat::kImageFolder ? read_pictures(path, description, targets)
                                            : read_test_part(path, config, description);
}

}  // namespace detail
}  // namespace dtrain
