// Trains a model with sharded Adam state, and saves it several times or restores it. Each rank
// prints, as a line of JSON, what that cost it.
// Usage: checkpoint-load MEGABYTES SAVES    The state is the weights and Adam's two moments.
#include <algorithm>
#include <atomic>
#include <chrono>
#include <thread>

#include <torch/nn/module.h>
#include <torch/optim/adam.h>

#include "dtrain/checkpoint/checkpointer.h"
#include "dtrain/optim/zero.h"
#include "dtrain/runtime/rank_main.h"
#include "dtrain/text.h"

namespace {

using Clock = std::chrono::steady_clock;

double field_of(const char* file, std::string_view name) {
  const std::string text = dtrain::read_file(file);
  return std::stod(text.substr(text.find(name) + name.size()));
}

double private_megabytes() { return field_of("/proc/self/status", "RssAnon:") * 1.024e-3; }

struct Cost {
  double milliseconds = 0;
  double megabytes =
      0;  ///< The most private memory that the process had, above what it had before.
};

/// A thread watches the memory meanwhile, so stalls are timed without this.
template <class Work>
Cost cost_of(const Work& work) {
  const double before = private_megabytes();
  std::atomic<double> peak = before;
  std::jthread watcher([&](const std::stop_token& stop) {
    while (!stop.stop_requested()) {
      peak = std::max<double>(peak, private_megabytes());
      std::this_thread::sleep_for(std::chrono::microseconds(500));
    }
  });
  const Clock::time_point start = Clock::now();
  work();
  const std::chrono::duration<double, std::milli> time = Clock::now() - start;
  return {time.count(), std::max<double>(peak, private_megabytes()) - before};
}

int run(std::int64_t megabytes, int saves) {
  const dtrain::Group& group = dtrain::world();
  torch::nn::Module model;
  for (int layer = 0; layer < 20; ++layer) {
    at::Tensor& weight = model.register_parameter(dtrain::strf("layer{}", layer),
                                                  at::ones({megabytes * 25 / 6, 1000}));
    weight.mutable_grad() = at::ones_like(weight);
  }
  dtrain::ZeroOptimizer optimizer(std::make_shared<torch::optim::Adam>(model.parameters()), group);
  optimizer.step();
  dtrain::Checkpointer checkpoints({.keep = 1});
  checkpoints.track("model", model);
  checkpoints.track("optimizer", optimizer);

  std::int64_t step = 0;
  const double read_before = field_of("/proc/self/io", "rchar:");
  const Cost restore = cost_of([&] { step = checkpoints.restore(); });
  const double read = field_of("/proc/self/io", "rchar:") - read_before;

  const auto begin_save = [&] { std::ignore = checkpoints.after_step(++step, {.save = true}); };
  const Cost first_save = cost_of([&] {
    begin_save();
    checkpoints.save_last_step();
  });
  std::vector<double> stalls;
  std::vector<double> totals;
  for (int save = 0; save < saves; ++save) {
    optimizer.step();
    group.barrier();
    const Clock::time_point start = Clock::now();
    begin_save();
    stalls.push_back(std::chrono::duration<double, std::milli>(Clock::now() - start).count());
    checkpoints.save_last_step();
    totals.push_back(std::chrono::duration<double, std::milli>(Clock::now() - start).count());
  }
  const auto median = [](std::vector<double> values) {
    std::ranges::sort(values);
    return values.at(values.size() / 2);
  };
  return dtrain::write_all(
             1,
             dtrain::strf(R"({{"restore_ms": {}, "restore_mb": {}, "read_mb": {}, "save_mb": {}, )"
                          R"("stall_ms": {}, "save_ms": {}}})"
                          "\n",
                          restore.milliseconds, restore.megabytes, read / 1e6, first_save.megabytes,
                          median(stalls), median(totals)))
             ? 1
             : 0;
}

}  // namespace

int main(int argc, char** argv) {
  if (argc != 3) return 2;
  return dtrain::run_as_rank([&] { return run(std::stoll(argv[1]), std::stoi(argv[2])); });
}
