#include <cmath>
#include <numeric>

#include <nlohmann/json.hpp>

#include "dtrain/error.h"
#include "dtrain/json.h"
#include "dtrain/log/logger.h"
#include "dtrain/run_directory.h"
#include "dtrain/runtime/liveness.h"
#include "dtrain/text.h"
#include "dtrain/train/reporter.h"
#include "dtrain/train/trainer.h"

namespace dtrain::detail {
namespace {

/// The figures in the order of their names, and then the samples.
at::Tensor row_of(const Evaluation& evaluation) {
  std::vector<double> row;
  for (const auto& entry : figures_of(evaluation).values) row.push_back(entry.second);
  row.push_back(static_cast<double>(evaluation.samples));
  return at::tensor(row, at::kDouble);
}

/// Accuracy where there are classes, and else the loss.
std::string headline(const Json& figures) {
  return figures.contains("accuracy")
             ? strf("accuracy {:.2f}%", 100 * figures["accuracy"].get<double>())
             : strf("loss {:.4f}", figures["loss"].get<double>());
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
    const Json& figures = report["folds"].back();
    write_info(strf(
        "fold {}: {}{}", fold + 1, headline(figures),
        figures.contains("accuracy") ? strf(", loss {:.4f}", figures["loss"].get<double>()) : ""));
  }
  replace_file(run.folds(), to_text(report, 2) + '\n', Durability::kPowerLoss);
  const Json& deviation = report["deviation"];
  write_info(strf("mean {}, standard deviation {}, over {} folds; see {}", headline(report["mean"]),
                  deviation.contains("accuracy")
                      ? strf("{:.2f}", 100 * deviation["accuracy"].get<double>())
                      : strf("{:.4f}", deviation["loss"].get<double>()),
                  results.size(0), shown_path(run.folds())));
}

}  // namespace

TrainResult cross_validate(const TrainingJob& job, const TaskData& data, const Group& group,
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
  std::vector<std::string> names;
  at::Tensor results;
  for (std::int64_t fold = own_team; fold < folds; fold += teams) {
    TrainResult result =
        train_once(job, hold_out_fold(data, config, fold), team, run.fold(fold + 1).root(),
                   strf("fold {}/{}: ", fold + 1, folds));
    if (result.was_stopped) return result;
    if (fold == own_team) {
      for (const auto& entry : figures_of(result.evaluation).values) names.push_back(entry.first);
      results = at::zeros({folds, std::ssize(names) + 1}, at::kDouble);
    }
    if (team.rank() == 0) results[fold].copy_(row_of(result.evaluation));
  }
  report_phase(Phase::kWaiting);
  patient.all_reduce(results);
  if (group.rank() == 0) report_folds(results, names, run);

  Evaluation overall{.accuracy = std::nan(""), .samples = data.train.size()};
  for (std::int64_t i = 0; const std::string& name : names) {
    double& figure = name == "loss"
                         ? overall.loss
                         : (name == "accuracy" ? overall.accuracy : overall.figures[name]);
    figure = results.select(1, i++).mean().item<double>();
  }
  return {overall};
}

}  // namespace dtrain::detail
