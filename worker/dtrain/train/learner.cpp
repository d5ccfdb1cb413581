#include "dtrain/train/learner.h"

#include <mutex>

#include <torch/utils.h>

#include "dtrain/error.h"
#include "dtrain/log/logger.h"
#include "dtrain/nn/dropout.h"
#include "dtrain/nn/sync_batch_norm.h"
#include "dtrain/optim/optimizer.h"
#include "dtrain/optim/state.h"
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

std::shared_ptr<Task> seeded_task(const TaskRequest& request, const MakeTask& make,
                                  const at::Generator& generator) {
  // LibTorch's layers are initialised from the one default generator, so trainers take turns.
  static std::mutex seeding;
  std::unique_lock lock(seeding);
  torch::manual_seed(static_cast<std::uint64_t>(request.config.seed));
  std::shared_ptr<Task> task = make(request);
  torch::manual_seed(seed_of_rank(request.config, request.group));
  lock.unlock();

  task->to(request.group.device());
  task->apply([&](torch::nn::Module& part) {
    if (auto* const dropout = part.as<Dropout>()) dropout->generator = generator;
  });
  if (request.config.ddp.sync_batchnorm) convert_sync_batchnorm(*task, request.norm_group);
  return task;
}

}  // namespace

Learner::Learner(
    const TaskRequest& request, const MakeTask& make,
    const std::function<std::unique_ptr<DeviceGraph>(const at::Generator&)>& make_graph)
    : config_(request.config),
      group_(request.group),
      generator_(new_generator(config_, group_)),
      ddp_(seeded_task(request, make, generator_), group_,
           {.broadcast_buffers = config_.ddp.broadcast_buffers,
            .find_unused_parameters = config_.ddp.find_unused_parameters,
            .bucket_cap_mb = config_.ddp.bucket_cap_mb,
            .grad_compress = config_.ddp.grad_compress,
            .will_shard = config_.ddp.sharded}),
      optimizer_(make_optimizer(config_.optimizer, ddp_.parameters(), group_)),
      scaler_(group_),
      // The fused updates take it in single precision on a GPU, and in double on the CPU.
      rate_(at::zeros({}, at::TensorOptions(group_.device())
                              .dtype(group_.device().is_cpu() ? at::kDouble : at::kFloat))),
      one_(at::ones({}, group_.device())) {
  if (config_.ddp.sharded) ddp_.keep_only_gradient_shares(*optimizer_);
  if (!config_.train.cuda_graph) return;
  std::unique_ptr<DeviceGraph> graph = make_graph(generator_);
  if (graph && !config_.ddp.find_unused_parameters) {
    replayed_.emplace(
        std::move(graph),
        ReplayedStep::Parts{[this](const LoadedTensors& batch) { return take_step(batch); },
                            [this] { return changing_state(); }, [this] { ddp_.abandon_step(); },
                            config_.train.batch_size, config_.train.deterministic},
        group_);
  } else if (group_.rank() == 0) {
    log_warning("training goes on without a CUDA graph: ",
                graph ? "ddp.find_unused_parameters needs the host at every step"
                      : "train.cuda_graph needs a GPU");
  }
}

void Learner::track_in(TrainingState& state) {
  state.track("model", task().saved_model());
  task().begin(state);
  state.track("optimizer", *optimizer_);
  state.track("scaler", scaler_);
  state.track("random", generator_);
}

ReplayedStep::State Learner::changing_state() const {
  ReplayedStep::State state{ddp_.parameters(), task().buffers(), {generator_}};
  for (const auto& more :
       {task().further_state(), optimizer_tensors(*optimizer_), scaler_.tensors()})
    state.others.insert(state.others.end(), more.begin(), more.end());
  std::erase_if(state.weights, std::not_fn(&at::Tensor::defined));
  std::erase_if(state.others, std::not_fn(&at::Tensor::defined));
  state.generators.push_back(at::globalContext().defaultGenerator(group_.device()));
  return state;
}

// The global batch is cut into parts before it is dealt out, so that they hold the same samples on
// any number of ranks. A rank without any runs the same passes on an empty batch, and so takes part
// in every collective with gradients of zero.
at::Tensor Learner::backward(const LoadedTensors& batch, std::int64_t part,
                             const at::Tensor& factor) {
  const auto first_row_of = [&](std::int64_t index) {
    const std::int64_t in_global_batch = batch.shard.batch_size * index / config_.train.accumulate;
    return (in_global_batch + group_.size() - 1 - group_.rank()) / group_.size();
  };
  TensorMap rows;
  for (const auto& [name, all] : batch.tensors)
    rows[name] = all.slice(0, first_row_of(part), first_row_of(part + 1));
  const auto local_only = part + 1 < config_.train.accumulate ? ddp_.no_sync() : nullptr;
  at::Tensor loss;
  {
    const Autocast autocast(group_.device(), config_.train.precision);
    loss = ddp_.forward(rows);
  }
  if (loss.dim() != 0)
    throw InputError("a task's forward must return one number: the sum of the losses");
  loss.backward(factor.to(loss.scalar_type()));
  return loss.detach();
}

at::Tensor Learner::take_step(const LoadedTensors& batch) {
  optimizer_->zero_grad();
  // DDP takes the mean over the ranks, and this turns that into the mean over the batch's weight.
  at::Tensor factor = one_ * batch.shard.loss_scale;
  const at::Tensor weight = task().weight(batch.tensors);
  if (weight.defined()) {
    const at::Tensor total = weight.detach().to(at::kDouble, /*non_blocking=*/false, /*copy=*/true);
    group_.all_reduce(total);
    factor = at::where(total.gt(0), group_.size() / total, 0).to(at::kFloat);
  }
  const bool scales = config_.train.precision == Precision::kFp16;
  const at::Tensor scaled = scales ? scaler_.scale(factor) : factor;
  at::Tensor loss = backward(batch, 0, scaled);
  for (std::int64_t part = 1; part < config_.train.accumulate; ++part)
    loss = loss + backward(batch, part, scaled);

  report_phase(Phase::kUpdating);
  const at::Tensor overflowed = scales ? scaler_.unscale_on_device(ddp_.gradients()) : at::Tensor();
  if (config_.train.clip_grad_norm) ddp_.clip_grad_norm(*config_.train.clip_grad_norm);
  control_steps(*optimizer_, {rate_, overflowed});
  optimizer_->step();
  task().after_update(scales ? one_ - overflowed : one_);
  return weight.defined() ? loss * factor / batch.shard.loss_scale : loss;
}

at::Tensor Learner::learn(const LoadedTensors& batch, std::int64_t step, double learning_rate) {
  set_learning_rate(*optimizer_, learning_rate);  // for the checkpoint
  rate_.fill_(learning_rate);
  task().before_step(step);
  return replayed_ ? replayed_->run(batch) : take_step(batch);
}

Evaluation Learner::evaluate(const Dataset& data, const EvaluateOptions& options) {
  ddp_.eval();
  Evaluation evaluation = evaluate_task(task(), data, group_, options);
  ddp_.train();
  return evaluation;
}

}  // namespace dtrain::detail
