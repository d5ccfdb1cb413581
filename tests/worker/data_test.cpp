#include <ATen/ATen.h>

#include "dtrain/data/readers.h"
#include "dtrain/data/sampler.h"
#include "tests/support.h"

namespace dtrain {
namespace {

using namespace std::string_literals;
using testing::ElementsAre;
using testing::HasSubstr;

std::vector<std::int64_t> to_vector(const at::Tensor& indices) {
  return {indices.const_data_ptr<std::int64_t>(),
          indices.const_data_ptr<std::int64_t>() + indices.numel()};
}

TEST(Sampler, HasTheOrderOfPyTorchsAndAdvancesTheEpoch) {
  ShardedSampler sampler({.samples = 10, .batch_size = 10, .seed = 2});
  EXPECT_TRUE(sampler.next().ends_epoch);
  const Shard second = sampler.next();
  EXPECT_EQ(second.epoch, 1);
  EXPECT_THAT(to_vector(second.indices), ElementsAre(6, 0, 3, 7, 8, 5, 1, 9, 2, 4));
}

TEST(Sampler, ShardsMakeUpTheBatchOfOneRankAndEpochsTheWholeData) {
  test::Dice dice(11);
  const auto up_to = [&](std::size_t most) { return static_cast<int>(1 + dice.below(most)); };
  for (int round = 0; round < 100; ++round) {
    SamplerOptions options{.samples = up_to(40), .batch_size = up_to(12), .seed = dice.below(99)};
    ShardedSampler alone(options);
    std::vector<ShardedSampler> ranks;
    for (options.world_size = up_to(8); options.rank < options.world_size; ++options.rank)
      ranks.emplace_back(options);

    std::vector<std::int64_t> seen;
    for (std::int64_t step = 0; step < alone.steps_per_epoch(); ++step) {
      std::vector<std::int64_t> batch;
      double weight = 0;
      for (ShardedSampler& rank : ranks) {
        const Shard shard = rank.next();
        std::ranges::copy(to_vector(shard.indices), std::back_inserter(batch));
        weight +=
            shard.loss_scale * static_cast<double>(shard.indices.numel()) / options.world_size;
      }
      EXPECT_THAT(batch, testing::UnorderedElementsAreArray(to_vector(alone.next().indices)));
      EXPECT_NEAR(weight, 1, 1e-12);
      std::ranges::copy(batch, std::back_inserter(seen));
    }
    std::ranges::sort(seen);
    EXPECT_EQ(seen, to_vector(at::arange(options.samples, at::kLong)));
  }
}

class IdxTest : public testing::Test {
 protected:
  std::string refusal(const std::string& content) {
    return test::refusal([&] { read_idx(folder.write("file-ubyte", content)); });
  }

  const std::string two_by_three = "\0\0\x08\x02\0\0\0\x02\0\0\0\x03"s + "abcdef";
  test::TemporaryFolder folder;
};

TEST_F(IdxTest, ReadsShapeAndValues) {
  const at::Tensor values = read_idx(folder.write("file", two_by_three));
  EXPECT_THAT(values.sizes().vec(), ElementsAre(2, 3));
  EXPECT_EQ(values[1][0].item<int>(), 'd');
}

TEST_F(IdxTest, EveryTruncationIsNamed) {
  for (std::size_t size = 0; size < two_by_three.size(); ++size) {
    EXPECT_THAT(refusal(two_by_three.substr(0, size)), HasSubstr("file-ubyte: is truncated"));
  }
}

TEST_F(IdxTest, WrongFilesAreNamed) {
  EXPECT_THAT(refusal("<html>404</html>"), HasSubstr("not an IDX file"));
  EXPECT_THAT(refusal(two_by_three + "g"), HasSubstr("more data"));
  EXPECT_THAT(refusal("\0\0\x0d\x01\0\0\0\x01...."s), HasSubstr("only unsigned bytes"));
  EXPECT_THAT(refusal("\0\0\x08\x02"s + std::string(8, '\x0f')), HasSubstr("truncated"));
  EXPECT_THAT(refusal("\0\0\x08\x03"s + std::string(12, '\xff')), HasSubstr("impossible shape"));
}

}  // namespace
}  // namespace dtrain
