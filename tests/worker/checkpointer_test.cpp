#include "dtrain/checkpoint/checkpointer.h"

#include <cmath>

#include <torch/nn/modules/linear.h>
#include <torch/optim/adam.h>
#include <torch/utils.h>

#include "dtrain/auto.h"
#include "runtime/checkpoint/folder.h"
#include "tests/support.h"
#include "tests/worker/job_group.h"

namespace dtrain {
namespace {

TEST(Checkpointer, WeightsThatAreNotFiniteOnOneRankStopAllOnceTheLastGoodStateIsOnTheDisk) {
  const Group& group = test::job_group();
  const test::TemporaryFolder own;
  const runtime::CheckpointFolder folder(group.broadcast(own.path().native()));
  const int culprit = group.size() - 1;
  torch::nn::Linear model(4, 2);
  Checkpointer checkpoints({.folder = own.path(), .every_steps = 1}, group);
  checkpoints.track("model", *model);
  ASSERT_TRUE(checkpoints.after_step(1));

  if (group.rank() == culprit) model->bias.detach().fill_(std::nan(""));
  try {
    std::ignore = checkpoints.after_step(2);
    ADD_FAILURE() << "the step was accepted";
  } catch (const NonFiniteError& error) {
    EXPECT_EQ(error.rank, culprit);
    EXPECT_THAT(error.what(), testing::HasSubstr("model.bias is not finite after step 2"));
  }
  EXPECT_TRUE(fs::exists(folder.path_of(1)));
  EXPECT_FALSE(fs::exists(folder.path_of(2)));
  group.barrier();
}

/// Convolutions are channels-last or not, and one weight is large enough to be cut among the ranks.
struct Training {
  Training(const Group& group, at::MemoryFormat format, bool zero) {
    torch::manual_seed(3);
    for (const auto& [name, side] : {std::pair("small", 3), {"large", 100}})
      model.register_parameter(name, at::randn({8, 5, side, side}).contiguous(format));
    model.register_buffer("own", at::full({2}, group.rank()));
    optimizer = auto_optim(std::make_shared<torch::optim::Adam>(model.parameters()), {zero}, group);
  }

  void step() {
    for (at::Tensor& weight : model.parameters()) weight.mutable_grad() = weight.detach().cos();
    optimizer->step();
    seen += 1;
  }

  void track_in(TrainingState& state) {
    state.track("model", model);
    state.track("optimizer", *optimizer);
    state.track("seen", seen, StateScope::kSummed);
  }

  torch::nn::Module model;
  std::shared_ptr<torch::optim::Optimizer> optimizer;
  int seen = 0;
};

/// `found` may hold only a part of a tensor, which is counted in the order of its own layout.
void expect_equal_state(const TrainingState& found, const TensorMap& expected) {
  std::size_t compared = 0;
  for (const detail::HeldTensor& held : found.held_tensors(0)) {
    if (held.key.starts_with("ranks/") || held.key == "model/own") continue;
    const at::Tensor whole = at::empty_like(held.part.layout()).copy_(expected.at(held.key));
    const at::Tensor same = flat_view(whole).narrow(0, held.part.first, held.part.values.numel());
    EXPECT_TRUE(flat_view(held.part.values.detach()).equal(same)) << held.key;
    ++compared;
  }
  EXPECT_EQ(compared, 9);
}

TEST(Checkpointer, RestoresIntoAnyRankCountLayoutAndSharding) {
  const Group& group = test::job_group();
  const test::TemporaryFolder own;
  const fs::path folder = group.broadcast(own.path().native());
  Training first(group, at::MemoryFormat::ChannelsLast, /*zero=*/true);
  Checkpointer saver({.folder = folder}, group);
  first.track_in(saver);
  EXPECT_FALSE(saver.can_restore());
  first.step();
  ASSERT_TRUE(saver.after_step(1));
  saver.save();
  EXPECT_EQ(saver.saved_step(), 1);
  Training whole(group, at::MemoryFormat::Contiguous, /*zero=*/false);
  TrainingState unsharded;
  whole.track_in(unsharded);
  whole.step();
  const TensorMap expected = test::own_state(unsharded);

  for (const Group& readers : {group, group.split(group.rank() < 2 ? 0 : 1)}) {
    // Only one group at a time may use a folder.
    const bool reads = readers.size() == group.size() || group.rank() < 2;
    for (const auto format : {at::MemoryFormat::ChannelsLast, at::MemoryFormat::Contiguous}) {
      for (const bool zero : reads ? std::vector{true, false} : std::vector<bool>{}) {
        Training second(readers, format, zero);
        Checkpointer loader({.folder = folder}, readers);
        second.track_in(loader);
        EXPECT_TRUE(loader.can_restore());
        EXPECT_EQ(loader.restore(), 1);
        expect_equal_state(loader, expected);
        EXPECT_EQ(second.model.named_buffers()["own"][0].item<int>(), readers.rank());
        EXPECT_EQ(readers.all_reduce(second.seen), group.size());
      }
    }
    group.barrier();
  }
}

TEST(Checkpointer, RestoringAgainGoesBackToTheLastCheckpointAndNotToASnapshot) {
  const test::TemporaryFolder own;
  int value = 1;
  Checkpointer checkpoints({.folder = own.path()}, test::job_group());
  checkpoints.track("value", value);
  ASSERT_TRUE(checkpoints.after_step(1));
  checkpoints.save();
  for (value = 2; value < 2000; ++value)
    ASSERT_TRUE(checkpoints.after_step(value, {.check_in = true}));
  EXPECT_EQ(checkpoints.restore(), 1);
  EXPECT_EQ(value, 1);
}

}  // namespace
}  // namespace dtrain
