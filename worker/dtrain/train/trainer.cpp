#include "dtrain/train/trainer.h"

#include <cmath>

#include <ATen/Parallel.h>

#include "dtrain/checkpoint/safetensors.h"
#include "dtrain/checkpoint/state_dict.h"
#include "dtrain/nn/sync_batch_norm.h"
#include "dtrain/run_directory.h"
#include "dtrain/runtime/liveness.h"
#include "dtrain/text.h"
#include "dtrain/train/data_guard.h"
#include "dtrain/train/learner.h"
#include "dtrain/train/reporter.h"
#include "dtrain/train/settings.h"
#include "dtrain/train/torchscript_source.h"

namespace dtrain {
namespace detail {
namespace {

/// The training loss on its way to the next line of the log. It is the same on every rank.
class LossTally {
 public:
  void expect(std::int64_t samples) { batch_sizes_.push_back(samples); }

  void add(std::span<const double> losses) {
    constexpr double kDecay = 0.98;
    for (std::size_t i = 0; i < losses.size(); ++i) {
      const auto samples = static_cast<double>(batch_sizes_.at(i));
      sum_ += losses[i];
      samples_ += samples;
      running_ = std::isnan(running_) ? losses[i] / samples
                                      : std::lerp(losses[i] / samples, running_, kDecay);
    }
    batch_sizes_.erase(batch_sizes_.begin(), batch_sizes_.begin() + std::ssize(losses));
  }

  double take_mean() { return std::exchange(sum_, 0) / std::exchange(samples_, 0); }
  double running_average() const { return running_; }

  TensorMap state_dict() const {
    return {{"values", at::tensor({sum_, samples_, running_}, at::kDouble)}};
  }

  void load_state_dict(const TensorMap& state) {
    const auto values = state.at("values").accessor<double, 1>();
    std::tie(sum_, samples_, running_) = std::tuple(values[0], values[1], values[2]);
  }

 private:
  std::vector<std::int64_t> batch_sizes_;
  double sum_ = 0;
  double samples_ = 0;
  double running_ = std::nan("");
};

/// The config by which the model is built. One that will be restored needs no initial weights.
Config config_for_model(const TrainingJob& job, bool will_be_restored) {
  Config config = job.config;
  config.model.path = job.torchscript;
  if (will_be_restored) config.model.weights = config.teacher.weights = fs::path();
  return config;
}

class Trainer {
 public:
  Trainer(const TrainingJob& job, const DataSplits& data, const Group& group,
          const fs::path& run_dir)
      : group_(group),
        run_(run_dir),
        checkpoints_(checkpoint_options(job.config, run_dir), group),
        config_(config_for_model(job, checkpoints_.can_restore())),
        train_samples_(data.train.size()),
        test_data_(data.test.with(plain_transform(config_))),
        evaluating_(evaluate_options(config_, group, data.classes)),
        loader_(data.train.with(training_transform(config_)), loader_options(config_, group),
                group),
        data_guard_(data, /*warns=*/group.rank() == 0),
        schedule_(plan_schedule(config_, loader_.steps_per_epoch())),
        steps_(std::min(schedule_.total_steps,
                        config_.train.max_steps.value_or(schedule_.total_steps))),
        learner_({config_, data.train.with(plain_transform(config_)), data.classes,
                  schedule_.total_steps, group,
                  sync_batchnorm_group(group, config_.ddp.sync_batchnorm_group)}) {
    checkpoints_.track("data", loader_);
    checkpoints_.track("dataset", data_guard_);
    learner_.track_in(checkpoints_);
    checkpoints_.track("metrics", tally_);
  }

  TrainResult run(const std::function<void()>& on_accepted, const std::string& label) {
    const std::int64_t resumed_step = checkpoints_.restore();
    on_accepted();
    begin_reporting(resumed_step, label);
    // A network that learns without labels is judged against what it was at first.
    if (resumed_step == 0 && config_.loss.name != LossName::kCrossEntropy) test();

    for (std::int64_t step = resumed_step + 1; step <= steps_; ++step) {
      report_step(step);
      const LoadedBatch batch = loader_.next();
      const double rate = config_.optimizer.peak_rate() * schedule_.factor(step - 1);
      const at::Tensor loss = learner_.learn(batch, step - 1, rate);
      note_batch(step, batch.shard);

      const bool logs = logs_after(step);
      const bool tests = tests_after(step, batch.shard);
      tally_.add(checkpoints_.end_step(step, loss, /*must_check_in=*/logs || tests));
      if (logs) log_training(rate);
      const std::optional<Score> score = tests ? score_of(config_, test()) : std::nullopt;
      if (!checkpoints_.save_if_due(/*must_save=*/tests, score)) return stop(step);
    }

    checkpoints_.save();
    // Only a run that was already complete has had no evaluation, and its log has that line.
    if (!evaluation_) evaluation_ = learner_.evaluate(test_data_, evaluating_);
    save_weights();
    return {*evaluation_};
  }

 private:
  bool logs_after(std::int64_t step) const {
    return step == 1 || step % config_.train.log_every == 0 || step == steps_;
  }

  bool tests_after(std::int64_t step, const Shard& shard) const {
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

  const Evaluation& test() {
    evaluation_ = learner_.evaluate(test_data_, evaluating_);
    if (reporter_) reporter_->record_test(*evaluation_);
    return *evaluation_;
  }

  void begin_reporting(std::int64_t resumed_step, const std::string& label) {
    if (group_.rank() != 0) return;
    const auto epoch_of = [this](std::int64_t step) {
      return (step + loader_.steps_per_epoch() - 1) / loader_.steps_per_epoch();
    };
    reporter_.emplace(run_.root(),
                      Progress{epoch_of(resumed_step), epoch_of(steps_), resumed_step, steps_},
                      label);
    if (resumed_step > 0) {
      return reporter_->say(strf("resuming after step {} of {} on {}", resumed_step, steps_,
                                 count_of(group_.size(), "rank")));
    }
    std::int64_t parameters = 0;
    for (const at::Tensor& parameter : learner_.objective().parameters())
      parameters += parameter.numel();
    reporter_->say(strf("training {} on {}: {} of {}, {} ({}, {}, {} each)",
                        count_of(parameters, "parameter"), count_of(train_samples_, "sample"),
                        count_of(steps_, "step"), config_.train.batch_size,
                        count_of(group_.size(), "rank"),
                        c10::DeviceTypeName(group_.device().type(), /*lower_case=*/true),
                        group_.backend_name(), count_of(at::get_num_threads(), "thread")));
  }

  TrainResult stop(std::int64_t step) {
    const std::int64_t saved = checkpoints_.saved_step();
    if (reporter_)
      reporter_->say(
          strf("stopped after step {}, which is {}saved", step, saved == step ? "" : "not "));
    return {evaluation_.value_or(Evaluation{}), /*was_stopped=*/true};
  }

  void save_weights() {
    report_phase(reporter_ ? Phase::kSaving : Phase::kWaiting);
    if (reporter_) {
      save_safetensors(run_.model(), state_dict(*learner_.objective().model));
      reporter_->say(strf("trained in {}; the weights are in {}",
                          format_seconds(reporter_->elapsed_seconds()), shown_path(run_.model())));
    }
    report_phase(Phase::kWaiting);
    group_.barrier();
  }

  Group group_;
  RunDirectory run_;
  Checkpointer checkpoints_;
  Config config_;
  std::int64_t train_samples_;
  Dataset test_data_;
  EvaluateOptions evaluating_;
  DataLoader loader_;
  DataGuard data_guard_;
  Schedule schedule_;
  std::int64_t steps_;
  Learner learner_;
  LossTally tally_;
  std::optional<Evaluation> evaluation_;
  std::optional<Reporter> reporter_;
};

}  // namespace

TrainResult train_once(const TrainingJob& job, const DataSplits& data, const Group& group,
                       const fs::path& run_dir, const std::string& label) {
  report_phase(Phase::kStarting);
  return Trainer(job, data, group, run_dir).run(job.on_accepted, label);
}

}  // namespace detail

TrainResult train(const Config& config, const DataSplits& data, const Group& group,
                  const fs::path& run_dir) {
  return detail::train_run(config, data, group, run_dir, [] {});
}

TrainResult detail::train_run(const Config& config, const DataSplits& data, const Group& group,
                              const fs::path& run_dir, const std::function<void()>& on_accepted) {
  const detail::TorchScriptSource script(config.model, RunDirectory(run_dir), group);
  bool is_accepted = false;
  const detail::TrainingJob job{config, script.path(), [&] {
                                  if (group.rank() != 0 || std::exchange(is_accepted, true)) return;
                                  script.keep_a_copy();
                                  on_accepted();
                                }};
  return config.folds ? detail::cross_validate(job, data, group, run_dir)
                      : detail::train_once(job, data, group, run_dir, "");
}

}  // namespace dtrain
