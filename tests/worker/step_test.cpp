// What makes the step fit for a GPU, as far as the CPU can show it.
#include <ATen/record_function.h>

#include "dtrain/checkpoint/state_dict.h"
#include "dtrain/train/learner.h"
#include "dtrain/train/settings.h"
#include "tests/support.h"
#include "tests/worker/job_group.h"

namespace dtrain {
namespace {

using test::job_group;

/// While it lives, notes the operators whose results the host must wait for.
class ValueReads {
 public:
  ValueReads() : handle_(at::addThreadLocalCallback(at::RecordFunctionCallback(enter, leave))) {
    found.clear();
  }
  ~ValueReads() { at::removeCallback(handle_); }
  ValueReads(const ValueReads&) = delete;
  ValueReads& operator=(const ValueReads&) = delete;

  static inline std::vector<std::string> found;

 private:
  // The CPU kernels of these read their own operands. Those for CUDA do so on the device.
  static bool reads_on_the_device(std::string_view name) {
    return name.starts_with("aten::_fused_") || name.starts_with("aten::_amp_");
  }

  static std::unique_ptr<at::ObserverContext> enter(const at::RecordFunction& call) {
    const std::string name = call.name();
    if (reads_on_the_device(name)) ++depth;
    for (const char* const reader :
         {"item", "_local_scalar_dense", "is_nonzero", "equal", "allclose", "nonzero",
          "masked_select", "bincount", "_unique2", "repeat_interleave"}) {
      if (depth == 0 && name == std::string("aten::") + reader) found.push_back(name);
    }
    return nullptr;
  }

  static void leave(const at::RecordFunction& call, at::ObserverContext* /*context*/) {
    if (reads_on_the_device(call.name())) --depth;
  }

  static inline int depth = 0;
  at::CallbackHandle handle_;
};

TaskData random_samples(const Config& config) {
  torch::manual_seed(5);
  const bool is_text = config.model.name == ModelName::kGpt;
  const at::Tensor targets = config.has_classes() ? at::arange(44) % 3 : at::randn({44, 3});
  const Dataset data = is_text
                           ? Dataset::from_tensors({{kTokens, at::randint(3, {44, 9}, at::kInt)}})
                           : TensorDataset(at::randint(256, {44, 2, 8, 8}, at::kByte), targets);
  return {.train = data, .test = data, .description = {.outputs = 3}};
}

/// The trainer's loop without its logs and checkpoints. An epoch is five whole batches and a part.
struct Steps {
  using MakeGraph = std::function<std::unique_ptr<detail::DeviceGraph>(const at::Generator&)>;

  explicit Steps(const Config& settings, const MakeGraph& make_graph = detail::make_device_graph)
      : config(with_small_sizes(settings)),
        data(detail::ready_for_training(random_samples(config), config, c10::kCPU)),
        loader(detail::transformed(data.train, detail::training_transform(config)),
               {.batch_size = 8}, job_group()),
        learner({config,
                 data.description,
                 {config.model.name == ModelName::kGpt ? std::vector{8L} : std::vector{2L, 8L, 8L}},
                 data.train,
                 20,
                 job_group(),
                 job_group()},
                make_task, make_graph) {
    learner.track_in(state);
  }

  static Config with_small_sizes(Config config) {
    config.data.on_device = OnDevice::kAlways;
    config.model.hidden = {8};
    config.model.width = config.loss.hidden = config.loss.outputs = config.train.batch_size = 8;
    config.model.depth = 1;
    return config;
  }

  at::Tensor take(int count) {
    std::vector<at::Tensor> losses;
    for (; count > 0; --count, ++step)
      losses.push_back(learner.learn(loader.next(), step, 0.01 / (1 + step)));
    return at::stack(losses);
  }

  Config config;
  TaskData data;
  TensorLoader loader;
  detail::Learner learner;
  TrainingState state;
  int step = 0;
};

std::vector<Config> every_kind_of_step() {
  const DataConfig augmented{
      .mean = {0.5}, .std = {0.2}, .augment = {"flip", "pad_crop", "resized_crop", "jitter"}};
  const OptimizerConfig zero{.name = OptimizerName::kAdamW, .zero = true};
  return {{.data = augmented,
           .model = {.name = ModelName::kConvnet, .dropout = 0.2},
           .loss = {.label_smoothing = 0.1, .learn_temperature = true, .balances_classes = true},
           .optimizer = {.momentum = 0.9},
           .train = {.accumulate = 2, .clip_grad_norm = 1},
           .ddp = {.sync_batchnorm = true,
                   .broadcast_buffers = BufferSync::kForwardPass,
                   .grad_compress = GradCompression::kBf16}},
          {.loss = {.name = LossName::kMse},
           .optimizer = zero,
           .train = {.precision = Precision::kFp16},
           .ddp = {.sharded = true}},
          {.model = {.name = ModelName::kGpt, .dropout = 0.1},
           .optimizer = {.name = OptimizerName::kAdam},
           .train = {.precision = Precision::kBf16}},
          {.data = augmented,
           .model = {.name = ModelName::kVit, .drop_path = 0.1},
           .loss = {.name = LossName::kDino, .final_teacher_temperature = 0.07},
           .teacher = {.final_momentum = 1},
           .optimizer = zero},
          {.data = augmented,
           .loss = {.name = LossName::kSwav},
           .teacher = {.buffers = TeacherBuffers::kCopy},
           .train = {.precision = Precision::kFp16}}};
}

TEST(Step, ReadsNoValueOfATensor) {
  for (int kind = 0; const Config& config : every_kind_of_step()) {
    Steps steps(config);
    const ValueReads reads;
    const at::Tensor losses = steps.take(7);
    EXPECT_THAT(ValueReads::found, testing::IsEmpty()) << "kind " << kind++;
    EXPECT_TRUE(losses.isfinite().all().item<bool>());
    EXPECT_THAT(ValueReads::found, testing::Contains("aten::item"))
        << "the line above is such a read";
  }
}

/// Does the work at each replay, as a graph would, unless it is told to fail in some way.
struct PretendedGraph final : detail::DeviceGraph {
  enum class Fault { kNone, kCannotCapture, kRunsTwice };

  PretendedGraph(Fault kind, int& count) : fault(kind), replays(count) {}

  void capture(const std::function<void()>& given) override {
    if (fault == Fault::kCannotCapture && job_group().rank() == job_group().size() - 1)
      throw std::runtime_error("not here");
    work = given;
  }

  void replay() override {
    ++replays;
    work();
    if (fault == Fault::kRunsTwice) work();
  }

  Fault fault;
  int& replays;
  std::function<void()> work;
};

TEST(Step, IsReplayedOnlyIfTheFirstReplayMatchesAndEndsAlikeEitherWay) {
  using enum PretendedGraph::Fault;
  for (Config config : every_kind_of_step()) {
    Steps eager(config);
    const at::Tensor losses = eager.take(8);
    config.train.cuda_graph = true;
    // Of eight steps, three warm up, one is captured, and one has a smaller batch.
    for (const auto& [fault, expected] :
         {std::pair(kNone, 3), {kCannotCapture, 0}, {kRunsTwice, 1}}) {
      int replays = 0;
      Steps graphed(config, [&](const at::Generator&) {
        return std::make_unique<PretendedGraph>(fault, replays);
      });
      EXPECT_TRUE(graphed.take(8).equal(losses));
      EXPECT_EQ(replays, expected);
      const TensorMap state = test::own_state(graphed.state);
      for (const auto& [key, tensor] : test::own_state(eager.state))
        EXPECT_TRUE(tensor.equal(state.at(key))) << key;
    }
  }
}

TEST(Step, WithShardedGradientsLeavesNoWholeOnes) {
  Config config{.optimizer = {.zero = true}, .train = {.accumulate = 2, .clip_grad_norm = 0.1}};
  Steps whole(config);
  config.ddp.sharded = true;
  Steps sharded(config);
  EXPECT_LT(test::distance(sharded.take(7), whole.take(7)), 1e-5);
  for (const at::Tensor& parameter : sharded.learner.task().parameters())
    EXPECT_FALSE(parameter.grad().defined());
}

TEST(ResidentData, IsAugmentedWithTheSameChoices) {
  const Dataset data = random_samples({}).train;
  const Dataset resident = data.resident_on(c10::kCPU);
  test::Dice dice(6);
  for (int round = 0; round < 40; ++round) {
    const Transform transform{
        .resize = dice.one_in(2) ? std::vector{6L, 11L} : std::vector<std::int64_t>{},
        .min_area = dice.one_in(2) ? 0.3 : 1,
        .pad = static_cast<std::int64_t>(dice.below(4)),
        .flip = dice.one_in(2),
        .jitter = dice.one_in(2),
        .mean = {0.1, 0.4},
        .std = {0.5},
        .views = dice.one_in(2) ? 2 : 1,
        .seed = dice.below(100)};
    const at::Tensor indices = at::randint(44, {round % 7}, at::kLong);
    EXPECT_LT(test::distance(resident.with(transform).batch(indices, round).inputs,
                             data.with(transform).batch(indices, round).inputs),
              2e-6);
  }
}

TEST(TensorDataset, KeepsTargetsThatAreNoClasses) {
  const at::Tensor x = at::zeros({3, 2});
  const at::Tensor all = at::arange(3);
  for (const at::Tensor& y : {at::tensor({0.25F, -0.5F, 3.0F}), at::ones({3, 2}, at::kDouble)})
    EXPECT_TRUE(TensorDataset(x, y).batch(all).targets.equal(y));
  EXPECT_EQ(TensorDataset(x, at::ones({3})).batch(all).targets.scalar_type(), at::kFloat);
  EXPECT_EQ(TensorDataset(x, at::ones({3}, at::kByte)).batch(all).targets.scalar_type(), at::kLong);
  EXPECT_EQ(Dataset::from_tensors({{kInputs, all}}).batch(all).inputs.scalar_type(), at::kLong);
  const Dataset read(3, {2}, [&](const at::Tensor&) { return Batch{x, at::full({3}, 0.5)}; });
  EXPECT_THAT(test::refusal([&] { read.batch(all); }), testing::HasSubstr("not class indices"));
}

}  // namespace
}  // namespace dtrain
