// A task of one's own, over named tensors: a weighted fit of a line.
//   example-own-task FOLDER
#include <torch/nn/modules/linear.h>

#include "dtrain/error.h"
#include "dtrain/runtime/rank_main.h"
#include "dtrain/train/trainer.h"

struct WeightedFit : dtrain::Task {
  torch::nn::Linear line = register_module("line", torch::nn::Linear(1, 1));

  at::Tensor forward(const dtrain::TensorMap& batch) override {
    return ((line(batch.at("x")) - batch.at("y")).square() * batch.at("trust")).sum();
  }
  at::Tensor weight(const dtrain::TensorMap& batch) const override {
    return batch.at("trust").sum();
  }
};

int main(int argc, char** argv) {
  return dtrain::run_as_rank([&] {
    if (argc != 2) throw dtrain::InputError("usage: example-own-task FOLDER");
    const at::Tensor x = at::linspace(-1, 1, 200).unsqueeze(1);
    const at::Tensor trust = at::arange(200).unsqueeze(1) % 3;
    const at::Tensor y = at::where(trust > 0, (0.75 * x) + 0.25, 100);

    const dtrain::TaskData data{
        dtrain::Dataset::from_tensors({{"x", x}, {"y", y}, {"trust", trust}})};
    const dtrain::Config config{.optimizer = {.lr = 0.2},
                                .train = {.epochs = 20, .batch_size = 32}};
    const auto make = [](const dtrain::TaskRequest&) { return std::make_shared<WeightedFit>(); };
    dtrain::train_task(config, data, make, dtrain::world(), argv[1]);
    return 0;
  });
}
