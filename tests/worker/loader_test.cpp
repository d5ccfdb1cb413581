#include <torch/data/datasets/base.h>
#include <torch/data/datasets/map.h>
#include <torch/data/samplers/random.h>
#include <torch/data/transforms/stack.h>
#include <torch/utils.h>

#include "dtrain/data/auto_dataloader.h"
#include "tests/support.h"
#include "tests/worker/job_group.h"

namespace dtrain {
namespace {

using test::job_group;

struct Counting : torch::data::datasets::Dataset<Counting> {
  torch::data::Example<> get(std::size_t index) override {
    const auto value = static_cast<std::int64_t>(index);
    return {at::full({2}, value, at::kFloat), at::scalar_tensor(value, at::kLong)};
  }
  std::optional<std::size_t> size() const override { return 11; }
};

/// The targets that all ranks get in the rest of an epoch, a sorted tensor for each batch.
at::Tensor epoch_of(DataLoader& loader) {
  std::vector<at::Tensor> batches;
  for (const LoadedBatch& batch : loader) {
    EXPECT_EQ(batch.data.sizes(), at::IntArrayRef({batch.target.numel(), 2}));
    EXPECT_NEAR(job_group().all_reduce(batch.weight), job_group().size(), 1e-12);
    batches.push_back(at::cat(job_group().all_gather(batch.target)).msort());
  }
  return at::cat(batches);
}

TEST(AutoDataloader, DealsOutEachSampleOncePerEpochInANewOrder) {
  DataLoader loader = auto_dataloader(Counting(), {.batch_size = 5}, job_group());
  DataLoader threaded = auto_dataloader(Counting().map(torch::data::transforms::Stack<>()),
                                        {.batch_size = 5, .workers = 3}, job_group());
  const at::Tensor first = epoch_of(loader);
  const at::Tensor second = epoch_of(loader);
  EXPECT_TRUE(first.msort().equal(at::arange(11)));
  EXPECT_FALSE(first.equal(second));
  EXPECT_TRUE(epoch_of(threaded).equal(first));
  EXPECT_TRUE(epoch_of(threaded).equal(second));

  DataLoader whole_batches =
      auto_dataloader(Counting(), {.batch_size = 5, .drop_last = true}, job_group());
  EXPECT_TRUE(epoch_of(whole_batches).equal(first.slice(0, 0, 10)));
}

TEST(AutoDataloader, AUsersSamplerNeedsNoSeedAndResumesInMidEpoch) {
  torch::manual_seed(static_cast<std::uint64_t>(job_group().rank()));
  const auto make = [] {
    return auto_dataloader(Counting(), torch::data::samplers::RandomSampler(9), {.batch_size = 4},
                           job_group());
  };
  DataLoader loader = make();
  EXPECT_TRUE(epoch_of(loader).msort().equal(at::arange(9)));
  loader.next();
  DataLoader resumed = make();
  resumed.load_state_dict(loader.state_dict());
  EXPECT_TRUE(epoch_of(resumed).equal(epoch_of(loader)));
}

TEST(Transform, DrawsFromSeedEpochAndIndexAlone) {
  const Transform transform{.min_area = 0.3, .pad = 2, .flip = true, .jitter = true, .seed = 5};
  const Dataset data =
      TensorDataset(at::rand({1, 3, 8, 8}).repeat({6, 1, 1, 1}), at::zeros({6})).with(transform);
  const at::Tensor all = data.batch(at::arange(6), 1).inputs;
  EXPECT_TRUE(data.batch(at::tensor({4}, at::kLong), 1).inputs[0].equal(all[4]));
  EXPECT_FALSE(all[0].equal(all[1]));
  EXPECT_FALSE(data.batch(at::arange(6), 2).inputs.equal(all));
}

TEST(Transform, PadCropAndFlipGiveEveryWindowOfThePaddedImage) {
  const at::Tensor image = at::arange(1, 13).to(at::kFloat).view({1, 1, 3, 4});
  const Dataset data = TensorDataset(image.repeat({400, 1, 1, 1}), at::zeros({400}))
                           .with({.pad = 1, .flip = true, .mean = {1}, .std = {2}});
  const at::Tensor drawn = (data.batch(at::arange(400)).inputs * 2) + 1;
  std::int64_t explained = 0;
  for (int choice = 0; choice < 18; ++choice) {
    const at::Tensor window = at::constant_pad_nd(image, {1, 1, 1, 1})
                                  .narrow(2, choice % 3, 3)
                                  .narrow(3, choice / 3 % 3, 4);
    const auto count =
        drawn.eq(choice < 9 ? window : window.flip(3)).flatten(1).all(1).sum().item<std::int64_t>();
    EXPECT_GT(count, 8) << choice;
    explained += count;
  }
  EXPECT_EQ(explained, 400);
}

}  // namespace
}  // namespace dtrain
