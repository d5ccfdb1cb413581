#include "dtrain/checkpoint/checkpointer.h"

#include <cmath>

#include <torch/nn/modules/linear.h>

#include "tests/support.h"
#include "tests/worker/job_group.h"

namespace dtrain {
namespace {

TEST(Checkpointer, WeightsThatAreNotFiniteOnOneRankStopAllOnceTheLastGoodStateIsOnTheDisk) {
  const Group& group = test::job_group();
  const test::TemporaryFolder own;
  const formats::CheckpointFolder folder(group.broadcast(own.path().native()));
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

}  // namespace
}  // namespace dtrain
