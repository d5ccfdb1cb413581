#include "dtrain/train/learner.h"

#include <mutex>

#include <torch/utils.h>

#include "dtrain/nn/dropout.h"
#include "dtrain/nn/sync_batch_norm.h"
#include "dtrain/optim/optimizer.h"
#include "dtrain/runtime/liveness.h"

namespace dtrain::detail {
namespace {

// Each rank draws its own numbers, or all would drop out the same units.
std::uint64_t seed_of_rank(const Config& config, const Group& group) {
  return static_cast<std::uint64_t>(config.seed) + 1 + static_cast<std::uint64_t>(group.rank());
}

at::Generator new_generator(const Config& config, const Group& group) {
  at::Generator generator = at::globalContext().defaultGenerator(group.device()).clone();
  generator.set_current_seed(seed_of_rank(config, group));
  return generator;
}

std::shared_ptr<Objective> seeded_objective(const ObjectiveRequest& request,
                                            const at::Generator& generator) {
  // LibTorch's layers are initialised from the one default generator, so trainers take turns.
  static std::mutex seeding;
  std::unique_lock lock(seeding);
  torch::manual_seed(static_cast<std::uint64_t>(request.config.seed));
  std::shared_ptr<Objective> objective = make_objective(request);
  torch::manual_seed(seed_of_rank(request.config, request.group));
  lock.unlock();

  objective->to(request.group.device());
  objective->apply([&](torch::nn::Module& part) {
    if (auto* const dropout = part.as<Dropout>()) dropout->generator = generator;
  });
  if (request.config.ddp.sync_batchnorm) convert_sync_batchnorm(*objective, request.norm_group);
  return objective;
}

}  // namespace

Learner::Learner(const ObjectiveRequest& request)
    : config_(request.config),
      group_(request.group),
      generator_(new_generator(config_, group_)),
      ddp_(seeded_objective(request, generator_), group_,
           {.broadcast_buffers = config_.ddp.broadcast_buffers,
            .find_unused_parameters = config_.ddp.find_unused_parameters,
            .bucket_cap_mb = config_.ddp.bucket_cap_mb,
            .grad_compress = config_.ddp.grad_compress}),
      optimizer_(make_optimizer(config_.optimizer, ddp_.parameters(), group_)),
      scaler_(group_) {
  if (config_.ddp.sharded) ddp_.shard_gradients(*optimizer_);
}

void Learner::track_in(TrainingState& state) {
  state.track("model", *ddp_.module().model);
  ddp_.module().begin(state);
  state.track("optimizer", *optimizer_);
  state.track("scaler", scaler_);
  state.track("random", generator_);
}

// The global batch is cut into parts before it is dealt out, so that they hold the same samples on
// any number of ranks. A rank without any runs the same passes on an empty batch, and so takes part
// in every collective with gradients of zero.
at::Tensor Learner::backward(const LoadedBatch& batch, std::int64_t part, std::int64_t step) {
  const auto first_row_of = [&](std::int64_t index) {
    const std::int64_t in_global_batch = batch.shard.batch_size * index / config_.train.accumulate;
    return (in_global_batch + group_.size() - 1 - group_.rank()) / group_.size();
  };
  const auto rows = [&](const at::Tensor& all) {
    return all.slice(0, first_row_of(part), first_row_of(part + 1));
  };
  const auto local_only = part + 1 < config_.train.accumulate ? ddp_.no_sync() : nullptr;
  at::Tensor loss;
  {
    const Autocast autocast(group_.device(), config_.train.precision);
    loss = ddp_.forward(rows(batch.data), rows(batch.target), step);
  }
  const double scale = config_.train.precision == Precision::kFp16 ? scaler_.current_scale() : 1;
  loss.backward(at::full_like(loss, batch.shard.loss_scale * scale));
  return loss.detach();
}

at::Tensor Learner::learn(const LoadedBatch& batch, std::int64_t step, double learning_rate) {
  optimizer_->zero_grad();
  at::Tensor loss = backward(batch, 0, step);
  for (std::int64_t part = 1; part < config_.train.accumulate; ++part)
    loss = loss + backward(batch, part, step);

  report_phase(Phase::kUpdating);
  if (config_.train.precision == Precision::kFp16 && !scaler_.unscale(*optimizer_)) return loss;
  if (config_.train.clip_grad_norm) ddp_.clip_grad_norm(*config_.train.clip_grad_norm);
  set_learning_rate(*optimizer_, learning_rate);
  optimizer_->step();
  ddp_.module().after_update(step);
  return loss;
}

Evaluation Learner::evaluate(const Dataset& data, const EvaluateOptions& options) {
  ddp_.eval();
  Evaluation evaluation = dtrain::evaluate(ddp_.module().predictor(options), data, group_, options);
  ddp_.train();
  return evaluation;
}

}  // namespace dtrain::detail
