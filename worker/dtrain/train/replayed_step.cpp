#include "dtrain/train/replayed_step.h"

#include <cmath>

#include "dtrain/checkpoint/loss_watch.h"
#include "dtrain/log/logger.h"
#include "dtrain/text.h"

namespace dtrain::detail {
namespace {

// In these the optimizer makes its state, cuDNN picks its kernels and NCCL connects.
constexpr std::int64_t kEagerStepsFirst = 3;

std::vector<at::Tensor> copies_on_host(std::vector<at::Tensor> tensors) {
  for (at::Tensor& tensor : tensors)
    tensor = tensor.detach().to(c10::kCPU, tensor.scalar_type(), false, /*copy=*/true);
  return tensors;
}

/// The state at one moment. It is kept on the host, as the device may have no room for it.
struct StateCopy {
  explicit StateCopy(const ReplayedStep::State& state)
      : weights(copies_on_host(state.weights)), others(copies_on_host(state.others)) {
    for (const at::Generator& generator : state.generators) random.push_back(generator.get_state());
  }

  void restore(ReplayedStep::State state) const {
    for (std::size_t i = 0; i < weights.size(); ++i) state.weights[i].detach().copy_(weights[i]);
    for (std::size_t i = 0; i < others.size(); ++i) state.others[i].detach().copy_(others[i]);
    for (std::size_t i = 0; i < random.size(); ++i) state.generators[i].set_state(random[i]);
  }

  std::vector<at::Tensor> weights;
  std::vector<at::Tensor> others;
  std::vector<at::Tensor> random;
};

double distance_between(const std::vector<at::Tensor>& left, const std::vector<at::Tensor>& right) {
  double squares = 0;
  for (std::size_t i = 0; i < left.size(); ++i)
    squares += (left[i].to(at::kDouble) - right.at(i)).square().sum().item<double>();
  return std::sqrt(squares);
}

}  // namespace

at::Tensor ReplayedStep::run(const LoadedTensors& batch) {
  if (!graph_ || batch.shard.batch_size != parts_.batch_size) return parts_.step(batch);
  const std::int64_t earlier = whole_batches_++;
  if (earlier == kEagerStepsFirst) capture(batch);
  // The comparison is a step later, where a number that the capture fixed by mistake would show.
  if (earlier <= kEagerStepsFirst) return parts_.step(batch);
  return earlier == kEagerStepsFirst + 1 ? replay_and_compare(batch) : replay(batch);
}

void ReplayedStep::capture(const LoadedTensors& batch) {
  batch_ = batch;
  for (auto& entry : batch_.tensors) entry.second = entry.second.clone();
  std::string problem;
  try {
    graph_->capture([this] { loss_ = parts_.step(batch_); });
  } catch (const std::exception& error) {
    const std::string_view reason = error.what();
    problem =
        strf("the step cannot be captured ({})", printable(reason.substr(0, reason.find('\n'))));
    parts_.abandon();
  }
  give_up_on(problem);
}

at::Tensor ReplayedStep::replay(const LoadedTensors& batch) {
  for (const auto& [name, tensor] : batch_.tensors) tensor.copy_(batch.tensors.at(name));
  graph_->replay();
  return loss_.clone();
}

at::Tensor ReplayedStep::replay_and_compare(const LoadedTensors& batch) {
  const StateCopy before(parts_.state());
  const at::Tensor replayed_loss = replay(batch);
  const StateCopy replayed(parts_.state());
  before.restore(parts_.state());
  at::Tensor loss = parts_.step(batch);
  const StateCopy eager(parts_.state());

  // Kernels that add in any order differ a little, measured against what the step changes.
  const double slack = parts_.must_be_exact ? 0 : 0.02;
  const auto differs = [&](const std::vector<at::Tensor> StateCopy::* part) {
    return !(distance_between(replayed.*part, eager.*part) <=
             slack * distance_between(before.*part, eager.*part));
  };
  const char* what = nullptr;
  if (differs(&StateCopy::others)) what = "optimizer state or buffers";
  if (differs(&StateCopy::weights)) what = "weights";
  if (!replayed_loss.allclose(loss, slack / 20, 0)) what = "losses";
  const bool gave_up = give_up_on(
      what == nullptr ? "" : strf("its first replay gave other {} than an eager step", what));
  if (!gave_up && group_.rank() == 0)
    write_info("the step now runs as a CUDA graph, whose first replay matched an eager step");
  return loss;
}

bool ReplayedStep::give_up_on(const std::string& problem) {
  const auto [rank, first_problem] = first_to_say(group_, problem);
  if (first_problem.empty()) return false;
  if (group_.rank() == 0)
    log_warning("training goes on without a CUDA graph: on rank ", rank, ", ", first_problem);
  graph_.reset();
  batch_ = {};
  return true;
}

}  // namespace dtrain::detail
