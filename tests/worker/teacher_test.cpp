#include <torch/utils.h>

#include "dtrain/checkpoint/safetensors.h"
#include "dtrain/checkpoint/state_dict.h"
#include "dtrain/models/models.h"
#include "dtrain/nn/momentum_teacher.h"
#include "tests/support.h"
#include "tests/worker/job_group.h"

namespace dtrain {
namespace {

using test::job_group;

std::shared_ptr<Classifier> small_convnet() {
  return make_model({.name = ModelName::kConvnet, .channels = {8}, .hidden = {4}}, {1, 4, 4}, 0);
}

TEST(MomentumTeacher, FollowsTheStudentByItsScheduleAndBufferPolicy) {
  for (const auto& [policy, expected_mean] : {std::pair(TeacherBuffers::kOwn, 0.0),
                                              {TeacherBuffers::kCopy, 8.0},
                                              {TeacherBuffers::kAverage, 2.0}}) {
    const auto student = small_convnet();
    const auto teacher = small_convnet();
    MomentumTeacher averager(
        student, teacher,
        {.momentum = 0.5, .final_momentum = 1, .total_steps = 10, .buffers = policy}, job_group());
    EXPECT_TRUE(state_dict(*teacher)["fc1.weight"].equal(state_dict(*student)["fc1.weight"]));
    EXPECT_EQ(teacher->is_training(), policy == TeacherBuffers::kOwn);
    EXPECT_FALSE(teacher->parameters()[0].requires_grad());
    EXPECT_DOUBLE_EQ(averager.momentum(0), 0.5);
    EXPECT_DOUBLE_EQ(averager.momentum(10), 1);

    state_dict(*student)["bn1.bias"].fill_(4);
    state_dict(*student)["bn1.running_mean"].fill_(8);
    averager.update(5);
    EXPECT_FLOAT_EQ(state_dict(*teacher)["bn1.bias"][0].item<float>(), 1);
    EXPECT_FLOAT_EQ(state_dict(*teacher)["bn1.running_mean"][0].item<float>(), expected_mean);
  }
}

TEST(MomentumTeacher, StartsFromAFileAndSharesItsStatistics) {
  torch::manual_seed(4);
  const test::TemporaryFolder folder;
  const TensorMap saved = state_dict(*small_convnet());
  save_safetensors(folder.path() / "teacher", saved);
  const auto teacher = small_convnet();
  const MomentumTeacher averager(small_convnet(), teacher, {.weights = folder.path() / "teacher"},
                                 job_group());
  EXPECT_TRUE(state_dict(*teacher)["conv1.weight"].equal(saved.at("conv1.weight")));
  teacher->forward(at::full({2, 1, 4, 4}, job_group().rank() + 1.0));
  EXPECT_TRUE(test::is_same_on_all_ranks(state_dict(*teacher)["bn1.running_mean"]));
}

TEST(MomentumTeacher, HasNoStochasticDepth) {
  const auto make = [] {
    return make_model({.name = ModelName::kVit, .width = 8, .drop_path = 0.9}, {1, 8, 8}, 0);
  };
  const auto student = make();
  const auto teacher = make();
  const MomentumTeacher averager(student, teacher, {}, job_group());
  const at::Tensor images = at::randn({16, 1, 8, 8});
  EXPECT_FALSE(student->forward(images).equal(student->forward(images)));
  EXPECT_TRUE(teacher->forward(images).equal(teacher->forward(images)));
}

}  // namespace
}  // namespace dtrain
