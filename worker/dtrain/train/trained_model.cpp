#include "dtrain/train/trained_model.h"

#include <nlohmann/json.hpp>

#include "dtrain/error.h"
#include "dtrain/json.h"
#include "dtrain/log/logger.h"
#include "dtrain/text.h"
#include "dtrain/train/reporter.h"
#include "dtrain/train/settings.h"

namespace dtrain::detail {
namespace {

std::optional<std::int64_t> number_of_fold(const fs::path& folder) {
  constexpr std::string_view kPrefix = "fold-";
  const std::string name = folder.filename();
  if (!name.starts_with(kPrefix) || is_present(RunDirectory(folder).config())) return std::nullopt;
  return to_integer(name.substr(kPrefix.size()));
}

/// What rank 0 reads; empty if there is no such file.
std::string from_rank_0(const fs::path& file, const Group& group) try {
  return group.broadcast(group.rank() == 0 ? read_if_present(file).value_or("") : "");
} catch (const std::system_error& error) {
  throw InputError(error.what());
}

}  // namespace

TrainedModel::TrainedModel(const ModelUse& use, Group group) : group_(std::move(group)) {
  const RunDirectory run(use.run.has_filename() ? use.run : use.run.parent_path());
  const std::int64_t fold =
      group_.broadcast(group_.rank() == 0 ? number_of_fold(run.root()).value_or(0) : 0);
  const RunDirectory whole(fold > 0 ? run.root().parent_path() : run.root());
  const std::string yaml = from_rank_0(whole.config(), group_);
  if (yaml.empty()) {
    throw InputError(
        strf("{} has no config.yaml; name the directory of a run of the built-in worker",
             in_quotes(shown_path(run.root()))));
  }
  config_ = load_saved_config(yaml, whole.config(), use.overrides);
  if (config_.folds && (fold < 1 || fold > *config_.folds))
    throw InputError(strf("the run has a model for each fold; name one, such as {}",
                          shown_path(whole.fold(1).root())));
  if (config_.folds) fold_ = fold - 1;
  choose_kernels(config_, group_.device());

  const bool chose_its_best = !config_.data.validation.empty() || config_.train.patience;
  const WhichWeights usual = chose_its_best && is_checkpoint(best_in(run.checkpoints()))
                                 ? WhichWeights::kBest
                                 : WhichWeights::kLast;
  const std::string weights = group_.broadcast(
      group_.rank() == 0 ? pack_weights(run, config_, use.weights.value_or(usual)) : "");

  // A run from before model.json has only its data to go by.
  const std::string described = from_rank_0(run.description(), group_);
  description_ = described.empty() ? measured_description(own_data(), config_)
                                   : parse_description(described, run.description());

  const MemoryFile script("dtrain-torchscript", from_rank_0(whole.torchscript(), group_));
  if (fs::file_size(script.path()) > 0) config_.model.path = script.path();
  config_.model.weights.clear();
  config_.model.freeze.clear();
  std::vector<std::int64_t> shape = plain_transform(config_).shape_from(description_.sample_shape);
  if (!description_.columns.empty())
    shape =
        prepared(Dataset::from_tensors({{kInputs, at::zeros({0, shape.at(0)})}})).sample_shape();
  const auto bank = config_.loss.has_teacher() ? std::optional(own_part("train")) : std::nullopt;
  task_ = make_task({config_, description_, shape, bank, 1, group_, group_});
  task_->to(group_.device());
  source_ = unpack_weights(weights, *task_);
  task_->eval();
}

const TaskData& TrainedModel::own_data() {
  if (data_) return *data_;
  if (std::error_code ignored;
      config_.data.format != DataFormat::kGenerated && !fs::exists(config_.data.path, ignored)) {
    throw InputError(
        strf("the run's data is no longer at {}; add data.path=PATH with its new place",
             in_quotes(config_.data.path.native())));
  }
  data_ = load_task_data(config_);
  if (fold_) data_ = hold_out_fold(*data_, config_, *fold_);
  if (group_.rank() == 0) std::ranges::for_each(data_->warnings, write_warning);
  return *data_;
}

Dataset TrainedModel::own_part(const std::string& split) {
  const TaskData& data = own_data();
  const auto same_column = [](const Column& now, const Column& then) {
    return now.name == then.name && now.categories == then.categories;
  };
  if (data.description.class_names != description_.class_names ||
      data.description.sample_shape != description_.sample_shape ||
      !std::ranges::equal(data.description.columns, description_.columns, same_column)) {
    throw InputError(
        strf("{} has other classes, columns or sizes than the run was trained on; name data to "
             "evaluate after the run's directory",
             in_quotes(shown_path(config_.data.path))));
  }
  if (group_.rank() == 0 && data.train.identity().fingerprint != description_.fingerprint)
    log_warning(
        "the training data has changed since the run, so a part that is split off it may now hold "
        "samples that the model has seen");
  if (split == "validation" && !data.validation)
    throw InputError("the run has no data.validation; use --split test");
  if (split == "train") return prepared(data.train);
  return prepared(split == "validation" ? *data.validation : *data.test);
}

Dataset TrainedModel::prepared(const Dataset& data) const {
  return transformed(standardised(data, description_), plain_transform(config_));
}

void evaluate_run(const ModelUse& use, const Group& group) {
  if (!use.input.empty() && !use.split.empty())
    throw InputError("--split is a part of the run's own data; leave it out, or the data");
  TrainedModel model(use, group);
  const std::string split = use.split.empty() ? "test" : use.split;
  std::optional<Samples> samples;
  if (!use.input.empty())
    samples = read_samples(use.input, model.config(), model.description(), Targets::kNeeded);
  if (samples && group.rank() == 0) std::ranges::for_each(samples->warnings, write_warning);
  const Evaluation evaluation =
      evaluate_task(model.task(), samples ? model.prepared(samples->data) : model.own_part(split),
                    group, evaluate_options(model.config(), group));
  if (group.rank() != 0) return;
  warn_unless_finite(split, evaluation);
  const Figures figures = figures_of(evaluation);
  if (use.prints_json) {
    Json all{{"weights", model.source()},
             {"data", samples ? shown_path(use.input) : split},
             {"samples", evaluation.samples}};
    all.update(figures.values);
    if (!figures.confusion_matrix.empty()) all["confusion_matrix"] = figures.confusion_matrix;
    return write_info(to_text(all));
  }
  write_info(strf("{}: {} {}", model.source(), samples ? shown_path(use.input) : split,
                  describe_figures(evaluation)));
  const std::vector<std::string>& names = model.description().class_names;
  for (std::size_t number = 0; const auto& row : figures.confusion_matrix) {
    write_info(strf("{} is taken for each class: {}",
                    number < names.size() ? printable(names[number]) : std::to_string(number),
                    c10::Join(" ", row)));
    ++number;
  }
}

}  // namespace dtrain::detail
