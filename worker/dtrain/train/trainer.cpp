#include "dtrain/train/trainer.h"

#include <ATen/Parallel.h>

#include "dtrain/nn/sync_batch_norm.h"
#include "dtrain/runtime/liveness.h"
#include "dtrain/text.h"
#include "dtrain/train/data_guard.h"
#include "dtrain/train/learner.h"
#include "dtrain/train/loss_tally.h"
#include "dtrain/train/patience.h"
#include "dtrain/train/reporter.h"
#include "dtrain/train/saved_model.h"
#include "dtrain/train/settings.h"
#include "dtrain/train/torchscript_source.h"

namespace dtrain {
namespace detail {
namespace {

/// The config by which the model is built. One that will be restored needs no initial weights.
Config config_for_model(const TrainingJob& job, bool will_be_restored) {
  Config config = job.config;
  config.model.path = job.torchscript;
  if (will_be_restored) config.model.weights = config.teacher.weights = fs::path();
  return config;
}

class Trainer {
 public:
  Trainer(const TrainingJob& job, const TaskData& data, const Group& group, const fs::path& run_dir)
      : stream_(job.config.train.cuda_graph ? use_side_stream(group.device()) : nullptr),
        group_(group),
        run_(run_dir),
        checkpoints_(checkpoint_options(job.config, run_dir), group),
        config_(config_for_model(job, checkpoints_.can_restore())),
        data_(ready_for_training(data, config_, group.device())),
        loader_(transformed(data_.train, training_transform(config_)),
                loader_options(config_, group), group),
        data_guard_(data, /*warns=*/group.rank() == 0),
        schedule_(plan_schedule(config_, loader_.steps_per_epoch())),
        steps_(std::min(schedule_.total_steps,
                        config_.train.max_steps.value_or(schedule_.total_steps))),
        request_{config_,
                 data_.description,
                 plain(data_.train).sample_shape(),
                 plain(data_.train),
                 schedule_.total_steps,
                 group,
                 sync_batchnorm_group(group, config_.ddp.sync_batchnorm_group)},
        learner_(request_, job.make),
        patience_(config_.train.patience, config_.train.min_delta) {
    checkpoints_.track("data", loader_);
    checkpoints_.track("dataset", data_guard_);
    learner_.track_in(checkpoints_);
    checkpoints_.track("metrics", tally_);
    if (config_.train.patience) checkpoints_.track("patience", patience_);
  }

  TrainResult run(const std::function<void()>& on_accepted, const std::string& label) {
    std::int64_t step = checkpoints_.restore();
    on_accepted();
    begin_reporting(step, label);
    // A network that learns without labels is judged against what it was at first.
    if (step == 0 && config_.loss.has_teacher()) evaluate_chosen_part();

    while (step < steps_ && !patience_.has_run_out()) {
      report_step(++step);
      const LoadedTensors batch = loader_.next();
      const double rate = config_.optimizer.peak_rate() * schedule_.factor(step - 1);
      const at::Tensor loss = learner_.learn(batch, step - 1, rate);
      note_batch(step, batch.shard);

      const bool logs = logs_after(step);
      const bool evaluates = evaluates_after(step, batch.shard);
      tally_.add(checkpoints_.end_step(step, loss, /*must_check_in=*/logs || evaluates));
      if (logs) log_training(rate);
      const std::optional<Score> score = evaluates ? judge_progress(step) : std::nullopt;
      if (!checkpoints_.save_if_due(/*must_save=*/evaluates, score)) return stop(step);
    }

    checkpoints_.save_last_step();
    // Only a run that was already complete has had no test, and its log has that line.
    if (!tested_)
      tested_ = learner_.evaluate(plain(*data_.test), evaluate_options(config_, group_));
    save_weights(step);
    return {*tested_};
  }

 private:
  Dataset plain(const Dataset& part) const { return transformed(part, plain_transform(config_)); }

  bool logs_after(std::int64_t step) const {
    return step == 1 || step % config_.train.log_every == 0 || step == steps_;
  }

  bool evaluates_after(std::int64_t step, const Shard& shard) const {
    return step == steps_ ||
           (shard.ends_epoch && (shard.epoch + 1) % config_.eval.every_epochs == 0);
  }

  void note_batch(std::int64_t step, const Shard& shard) {
    tally_.expect(shard.batch_size);
    if (reporter_) reporter_->advance(shard.epoch + 1, step, shard.batch_size);
  }

  void log_training(double rate) {
    const double loss = tally_.take_mean();
    if (reporter_) reporter_->record_training(loss, tally_.running_average(), rate);
  }

  Evaluation evaluate(const std::string& split, const Dataset& part) {
    Evaluation evaluation = learner_.evaluate(plain(part), evaluate_options(config_, group_));
    if (reporter_) reporter_->record_evaluation(split, evaluation);
    if (split == "test") tested_ = evaluation;
    return evaluation;
  }

  /// The part by which checkpoints are chosen.
  Evaluation evaluate_chosen_part() {
    return data_.validation ? evaluate("validation", *data_.validation)
                            : evaluate("test", *data_.test);
  }

  // With validation data, the test data is looked at only once, at the end.
  std::optional<Score> judge_progress(std::int64_t step) {
    std::optional<Score> score = score_of(config_, evaluate_chosen_part());
    patience_.note(score);
    if (data_.validation && (step == steps_ || patience_.has_run_out()))
      evaluate("test", *data_.test);
    return score;
  }

  void begin_reporting(std::int64_t resumed_step, const std::string& label) {
    if (group_.rank() != 0) return;
    save_description(run_, request_);
    const auto epoch_of = [this](std::int64_t step) {
      return (step + loader_.steps_per_epoch() - 1) / loader_.steps_per_epoch();
    };
    reporter_.emplace(run_.root(),
                      Progress{epoch_of(resumed_step), epoch_of(steps_), resumed_step, steps_},
                      label);
    if (resumed_step > 0) {
      reporter_->say(strf("resuming after step {} of {} on {}", resumed_step, steps_,
                          count_of(group_.size(), "rank")));
      if (resumed_step >= steps_)
        reporter_->say("nothing is left to do; to train on, raise train.epochs or train.max_steps");
      return;
    }
    std::int64_t parameters = 0;
    std::int64_t frozen = 0;
    for (const at::Tensor& parameter : learner_.task().parameters())
      (parameter.requires_grad() || config_.model.freeze.empty() ? parameters : frozen) +=
          parameter.numel();
    reporter_->say(strf("training {} on {}: {} of {}, {} ({}, {}, {} each)",
                        count_of(parameters, "parameter"), count_of(data_.train.size(), "sample"),
                        count_of(steps_, "step"), config_.train.batch_size,
                        count_of(group_.size(), "rank"),
                        c10::DeviceTypeName(group_.device().type(), /*lower_case=*/true),
                        group_.backend_name(), count_of(at::get_num_threads(), "thread")));
    if (frozen > 0) reporter_->say(strf("another {} are frozen", frozen));
  }

  TrainResult stop(std::int64_t step) {
    const std::int64_t saved = checkpoints_.saved_step();
    if (reporter_)
      reporter_->say(
          strf("stopped after step {}, which is {}saved", step, saved == step ? "" : "not "));
    return {tested_.value_or(Evaluation{}), /*was_stopped=*/true};
  }

  void save_weights(std::int64_t step) {
    report_phase(reporter_ ? Phase::kSaving : Phase::kWaiting);
    if (reporter_) {
      if (patience_.has_run_out() && step < steps_) {
        reporter_->say(
            strf("stopped early, after {} without a better {}; dtrain evaluate and dtrain predict "
                 "use the best checkpoint",
                 count_of(*config_.train.patience, "evaluation"), config_.checkpoint.best));
      }
      save_final_weights(run_, learner_.task(), step);
      reporter_->say(strf("trained in {}; the weights are in {}",
                          format_seconds(reporter_->elapsed_seconds()), shown_path(run_.model())));
    }
    report_phase(Phase::kWaiting);
    group_.barrier();
  }

  // This comes first, as autograd ties each parameter to the stream of its first use.
  std::shared_ptr<void> stream_;
  Group group_;
  RunDirectory run_;
  Checkpointer checkpoints_;
  Config config_;
  TaskData data_;
  TensorLoader loader_;
  DataGuard data_guard_;
  Schedule schedule_;
  std::int64_t steps_;
  TaskRequest request_;
  Learner learner_;
  Patience patience_;
  LossTally tally_;
  std::optional<Evaluation> tested_;
  std::optional<Reporter> reporter_;
};

}  // namespace

TrainResult train_once(const TrainingJob& job, const TaskData& data, const Group& group,
                       const fs::path& run_dir, const std::string& label) {
  report_phase(Phase::kStarting);
  return Trainer(job, data, group, run_dir).run(job.on_accepted, label);
}

}  // namespace detail

TrainResult train(const Config& config, const DataSplits& data, const Group& group,
                  const fs::path& run_dir) {
  return train_task(config, detail::as_task_data(data), make_task, group, run_dir);
}

TrainResult train_task(const Config& config, const TaskData& data, const MakeTask& make,
                       const Group& group, const fs::path& run_dir) {
  return detail::train_run(config, detail::split_by_seed(data, config), make, group, run_dir,
                           [] {});
}

TrainResult detail::train_run(const Config& config, const TaskData& data, const MakeTask& make,
                              const Group& group, const fs::path& run_dir,
                              const std::function<void()>& on_accepted) {
  if (group.rank() == 0) std::ranges::for_each(data.warnings, write_warning);
  if (group.rank() == 0 && config.train.patience && !data.validation)
    log_warning(
        "train.patience goes by the test data, which flatters the result; set data.validation");
  choose_kernels(config, group.device());
  const detail::TorchScriptSource script(config.model, RunDirectory(run_dir), group);
  bool is_accepted = false;
  const detail::TrainingJob job{config, make, script.path(), [&] {
                                  if (group.rank() != 0 || std::exchange(is_accepted, true)) return;
                                  script.keep_a_copy();
                                  on_accepted();
                                }};
  return config.folds ? detail::cross_validate(job, data, group, run_dir)
                      : detail::train_once(job, data, group, run_dir, "");
}

}  // namespace dtrain
