#include <numeric>
#include <span>

#include <ATen/CPUGeneratorImpl.h>
#include <nlohmann/json.hpp>

#include "dtrain/error.h"
#include "dtrain/json.h"
#include "dtrain/log/logger.h"
#include "dtrain/run_directory.h"
#include "dtrain/runtime/liveness.h"
#include "dtrain/text.h"
#include "dtrain/train/trainer.h"

namespace dtrain::detail {
namespace {

/// Fold `index` of a seeded shuffle of the training data is held out, and stands as the test data.
DataSplits hold_out(const Config& config, const DataSplits& data, std::int64_t index) {
  const auto generator = at::detail::createCPUGenerator(static_cast<std::uint64_t>(config.seed));
  std::vector<at::Tensor> parts =
      at::randperm(data.train.size(), generator, at::kLong).tensor_split(*config.folds);
  const at::Tensor held = parts[index];
  parts.erase(parts.begin() + index);
  return {data.train.subset(at::cat(parts)), data.train.subset(held), data.classes};
}

/// The figures that are reported, each in a column of the results.
std::vector<std::string> figure_names(const Config& config) {
  std::vector<std::string> names{"accuracy", "loss"};
  for (const std::string& name : config.eval.metrics) {
    if (name != "confusion_matrix") names.push_back(name);
  }
  return names;
}

at::Tensor row_of(const Evaluation& evaluation, const std::vector<std::string>& names) {
  std::vector<double> row{evaluation.accuracy, evaluation.loss};
  for (const std::string& name : std::span(names).subspan(row.size()))
    row.push_back(evaluation.figures.at(name));
  row.push_back(static_cast<double>(evaluation.samples));
  return at::tensor(row, at::kDouble);
}

void report_folds(const at::Tensor& results, const std::vector<std::string>& names,
                  const RunDirectory& run) {
  const auto named = [&](const at::Tensor& row, Json figures) {
    for (std::int64_t i = 0; i < std::ssize(names); ++i) figures[names[i]] = row[i].item<double>();
    return figures;
  };
  Json report{{"folds", Json::array()},
              {"mean", named(results.mean(0), {})},
              {"deviation", named(results.std(at::IntArrayRef{0}, /*unbiased=*/true), {})}};
  for (std::int64_t fold = 0; fold < results.size(0); ++fold) {
    const at::Tensor row = results[fold];
    report["folds"].push_back(
        named(row, {{"fold", fold + 1}, {"samples", row[-1].item<std::int64_t>()}}));
    write_info(strf("fold {}: accuracy {:.2f}%, loss {:.4f}", fold + 1, 100 * row[0].item<double>(),
                    row[1].item<double>()));
  }
  replace_file(run.folds(), to_text(report, 2) + '\n', Durability::kPowerLoss);
  write_info(strf("mean accuracy {:.2f}%, standard deviation {:.2f}, over {} folds; see {}",
                  100 * report["mean"]["accuracy"].get<double>(),
                  100 * report["deviation"]["accuracy"].get<double>(), results.size(0),
                  shown_path(run.folds())));
}

}  // namespace

TrainResult cross_validate(const TrainingJob& job, const DataSplits& data, const Group& group,
                           const fs::path& run_dir) {
  const Config& config = job.config;
  const std::int64_t folds = *config.folds;
  if (folds > data.train.size())
    throw InputError(strf("'folds' is {}, but there are only {}", folds,
                          count_of(data.train.size(), "training sample")));
  const std::int64_t teams = std::min<std::int64_t>(folds, group.size());
  const std::int64_t own_team = group.rank() * teams / group.size();
  const Group team = group.split(own_team);
  // A team with fewer folds waits for as long as the others train.
  std::vector<int> all(group.size());
  std::iota(all.begin(), all.end(), 0);
  const Group patient = group.subgroup(all, std::chrono::days(20));

  const RunDirectory run(run_dir);
  const std::vector<std::string> names = figure_names(config);
  const at::Tensor results = at::zeros({folds, std::ssize(names) + 1}, at::kDouble);
  for (std::int64_t fold = own_team; fold < folds; fold += teams) {
    TrainResult result =
        train_once(job, hold_out(config, data, fold), team, run.fold(fold + 1).root(),
                   strf("fold {}/{}: ", fold + 1, folds));
    if (result.was_stopped) return result;
    if (team.rank() == 0) results[fold].copy_(row_of(result.evaluation, names));
  }
  report_phase(Phase::kWaiting);
  patient.all_reduce(results);
  if (group.rank() == 0) report_folds(results, names, run);

  const at::Tensor mean = results.mean(0);
  Evaluation overall{mean[1].item<double>(), mean[0].item<double>(), data.train.size()};
  for (std::int64_t i = 2; i < std::ssize(names); ++i)
    overall.figures[names[i]] = mean[i].item<double>();
  return {overall};
}

}  // namespace dtrain::detail
