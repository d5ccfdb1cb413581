#include "dtrain/train/trainer.h"

#include <cmath>
#include <optional>

#include <torch/utils.h>

#include "dtrain/checkpoint/safetensors.h"
#include "dtrain/data/sampler.h"
#include "dtrain/distributed/ddp.h"
#include "dtrain/models/models.h"
#include "dtrain/optim/optimizer.h"
#include "dtrain/optim/schedule.h"
#include "dtrain/run_directory.h"
#include "dtrain/runtime/liveness.h"
#include "dtrain/text.h"
#include "dtrain/train/reporter.h"

namespace dtrain {
namespace {

std::shared_ptr<Classifier> seeded_model(const Config& config, const DataSplits& data,
                                         const Group& group) {
  const auto seed = static_cast<std::uint64_t>(config.seed);
  torch::manual_seed(seed);
  auto model = make_model(config.model, data.train.sample_shape(), data.classes);
  model->to(group.device());
  // From here on each rank draws its own numbers, or all would drop out the same units.
  torch::manual_seed(seed + 1 + static_cast<std::uint64_t>(group.rank()));
  return model;
}

Schedule plan_schedule(const Config& config, std::int64_t steps_per_epoch) {
  const auto& [epochs, max_steps] = std::tie(config.train.epochs, config.train.max_steps);
  return {.name = config.schedule.name,
          .warmup_steps =
              std::llround(config.schedule.warmup_epochs * static_cast<double>(steps_per_epoch)),
          .total_steps = epochs ? *epochs * steps_per_epoch : max_steps.value_or(steps_per_epoch)};
}

class Trainer {
 public:
  Trainer(const Config& config, const DataSplits& data, const Group& group, const fs::path& run_dir)
      : config_(config),
        data_(data),
        group_(group),
        model_(seeded_model(config, data, group), group,
               {.broadcast_buffers = config.ddp.broadcast_buffers,
                .find_unused_parameters = config.ddp.find_unused_parameters,
                .bucket_cap_mb = config.ddp.bucket_cap_mb}),
        optimizer_(make_optimizer(config.optimizer, model_.module().parameters())),
        sampler_({.samples = data.train.size(),
                  .batch_size = config.train.batch_size,
                  .rank = group.rank(),
                  .world_size = group.size(),
                  .seed = static_cast<std::uint64_t>(config.seed)}),
        schedule_(plan_schedule(config, sampler_.steps_per_epoch())),
        steps_(std::min(schedule_.total_steps,
                        config.train.max_steps.value_or(schedule_.total_steps))),
        loss_sum_(at::zeros({}, at::TensorOptions(group.device()).dtype(at::kDouble))) {
    if (group.rank() != 0) return;
    run_.emplace(run_dir);
    reporter_.emplace(run_->metrics(), ((steps_ - 1) / sampler_.steps_per_epoch()) + 1, steps_);
  }

  Evaluation run() {
    announce();
    Evaluation evaluation;
    for (std::int64_t step = 1; step <= steps_; ++step) {
      report_step(step);
      report_phase(Phase::kLoadingBatch);
      const Shard shard = sampler_.next();
      const double rate = config_.optimizer.lr * schedule_.factor(step - 1);
      train_step(shard, rate);
      if (reporter_) reporter_->advance(shard.epoch + 1, step, shard.batch_size);

      const bool is_last = step == steps_;
      if (step == 1 || step % config_.train.log_every == 0 || is_last) log_training(rate);
      if (shard.ends_epoch || is_last) evaluation = test();
    }
    save();
    return evaluation;
  }

 private:
  // A rank without samples runs the same step on an empty batch, and so takes part in every
  // collective with gradients of zero.
  void train_step(const Shard& shard, double rate) {
    const Batch batch = data_.train.batch(shard.indices);
    set_learning_rate(*optimizer_, rate);
    optimizer_->zero_grad();
    const at::Tensor scores = model_.forward(batch.inputs.to(group_.device()));
    const at::Tensor loss =
        at::cross_entropy_loss(scores, batch.targets.to(group_.device()), {}, at::Reduction::Sum);
    (loss * shard.loss_scale).backward();
    report_phase(Phase::kUpdating);
    optimizer_->step();
    loss_sum_.add_(loss.detach());
    loss_samples_ += shard.batch_size;
  }

  void log_training(double rate) {
    report_phase(Phase::kWaiting);
    group_.all_reduce(loss_sum_);
    const double loss =
        loss_sum_.item<double>() / static_cast<double>(std::exchange(loss_samples_, 0));
    loss_sum_.zero_();
    if (reporter_) reporter_->record_training(loss, rate);
  }

  Evaluation test() {
    model_.eval();
    const Evaluation evaluation =
        evaluate([this](const at::Tensor& inputs) { return model_.forward(inputs); }, data_.test,
                 group_, std::max<std::int64_t>(config_.train.batch_size, group_.size()));
    model_.train();
    if (reporter_) reporter_->record_test(evaluation);
    return evaluation;
  }

  void announce() {
    if (!reporter_) return;
    std::int64_t parameters = 0;
    for (const at::Tensor& parameter : model_.module().parameters())
      parameters += parameter.numel();
    reporter_->say(strf("training {} on {}: {} of {}, {} ({}, {}, {} each)",
                        count_of(parameters, "parameter"), count_of(data_.train.size(), "sample"),
                        count_of(steps_, "step"), config_.train.batch_size,
                        count_of(group_.size(), "rank"),
                        c10::DeviceTypeName(group_.device().type(), /*lower_case=*/true),
                        group_.backend_name(), count_of(at::get_num_threads(), "thread")));
  }

  void save() {
    report_phase(run_ ? Phase::kSaving : Phase::kWaiting);
    if (run_ && reporter_) {
      save_safetensors(run_->model(), state_dict(model_.module()));
      reporter_->say(strf("trained in {}; the weights are in {}",
                          format_seconds(reporter_->elapsed_seconds()),
                          printable(fs::proximate(run_->model()).native())));
    }
    report_phase(Phase::kWaiting);
    group_.barrier();
  }

  const Config& config_;
  const DataSplits& data_;
  const Group& group_;
  DistributedDataParallel<Classifier> model_;
  std::unique_ptr<torch::optim::Optimizer> optimizer_;
  ShardedSampler sampler_;
  Schedule schedule_;
  std::int64_t steps_;
  at::Tensor loss_sum_;  // this rank's, since the last log line
  std::int64_t loss_samples_ = 0;
  std::optional<RunDirectory> run_;
  std::optional<detail::Reporter> reporter_;
};

}  // namespace

Evaluation train(const Config& config, const DataSplits& data, const Group& group,
                 const fs::path& run_dir) {
  report_phase(Phase::kStarting);
  return Trainer(config, data, group, run_dir).run();
}

}  // namespace dtrain
