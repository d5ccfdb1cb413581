// Your own model and loop, with ZeRO, checkpoints and metrics. Kill a rank, or stop and resume it:
//   dtrain launch --nproc-per-node 2 --max-restarts 3 --run-dir run --no-python example-own-loop
#include <torch/nn/modules/linear.h>
#include <torch/optim/adam.h>
#include <torch/utils.h>

#include "dtrain/auto.h"
#include "dtrain/checkpoint/checkpointer.h"
#include "dtrain/data/generated.h"
#include "dtrain/log/logger.h"
#include "dtrain/metrics/evaluate.h"
#include "dtrain/runtime/rank_main.h"

namespace {

struct Net : torch::nn::Module {
  torch::nn::Linear hidden = register_module("hidden", torch::nn::Linear(28 * 28, 64));
  torch::nn::Linear output = register_module("output", torch::nn::Linear(64, 10));

  torch::Tensor forward(const torch::Tensor& images) {
    return output(torch::dropout(hidden(images.flatten(1)).relu(), 0.1, is_training()));
  }
};

int train(std::int64_t steps) {
  const auto data = dtrain::generate_data(4000, 500);
  torch::manual_seed(static_cast<std::uint64_t>(dtrain::world().rank()));
  auto model = dtrain::auto_model(std::make_shared<Net>());
  auto optimizer =
      dtrain::auto_optim(std::make_shared<torch::optim::Adam>(model->parameters()), {.zero = true});
  auto loader = dtrain::auto_dataloader(data.train.with({.pad = 1}), {.batch_size = 50});
  dtrain::Metric training_loss = dtrain::cross_entropy();

  dtrain::Checkpointer checkpoints({.every_steps = 100});
  checkpoints.track("model", model->module());
  checkpoints.track("optimizer", *optimizer);
  checkpoints.track("data", loader);
  checkpoints.track("training-loss", training_loss);

  for (auto step = checkpoints.restore() + 1; step <= steps; ++step) {
    const auto batch = loader.next();
    optimizer->zero_grad();
    const auto scores = model->forward(batch.data);
    const auto loss = torch::cross_entropy_loss(scores, batch.target, {}, at::Reduction::Sum);
    (loss * batch.shard.loss_scale).backward();
    optimizer->step();
    training_loss.update(scores, batch.target);
    if (!checkpoints.after_step(step, {.loss = loss})) return dtrain::Checkpointer::exit_status();
  }
  checkpoints.save();

  model->eval();
  const auto result = dtrain::evaluate([&](const auto& x) { return model->forward(x); }, data.test);
  dtrain::log_info("training loss ", training_loss.compute(), ", accuracy ", result.accuracy);
  return 0;
}

}  // namespace

int main(int argc, char** argv) {
  return dtrain::run_as_rank([&] { return train(argc > 1 ? std::stoll(argv[1]) : 400); });
}
