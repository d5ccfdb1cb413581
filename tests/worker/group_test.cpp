#include <numeric>

#include "dtrain/files.h"
#include "tests/support.h"
#include "tests/worker/job_group.h"

namespace dtrain {
namespace {

using test::job_group;

TEST(Group, ReducesAStridedViewInPlace) {
  const at::Tensor matrix = at::ones({3, 2});
  job_group().all_reduce(matrix.select(1, 0));
  EXPECT_EQ(matrix.sum().item<int>(), (3 * job_group().size()) + 3);
}

TEST(Group, NumbersArriveUnchanged) {
  const Group& group = job_group();
  const int last = group.size() - 1;
  constexpr std::int64_t kBeyondDoubles = (std::int64_t{1} << 60) + 1;
  EXPECT_EQ(group.broadcast(kBeyondDoubles + group.rank(), last), kBeyondDoubles + last);
  EXPECT_EQ(group.broadcast(0.1 * (group.rank() + 1)), 0.1);
  EXPECT_EQ(group.all_reduce(group.rank(), Reduction::kMax), last);
  EXPECT_EQ(group.all_reduce(2, Reduction::kProduct), 1 << group.size());
  EXPECT_EQ(group.all_reduce(1 << group.rank(), Reduction::kOr), (1 << group.size()) - 1);
  EXPECT_EQ(group.all_reduce(1 | (2 << group.rank()), Reduction::kAnd), last == 0 ? 3 : 1);
  EXPECT_EQ(group.broadcast(std::string(group.rank(), 'x'), last), std::string(last, 'x'));
}

TEST(Group, GathersUnevenAndEmptyParts) {
  const Group& group = job_group();
  const at::Tensor whole = at::arange(20).view({10, 2});
  EXPECT_TRUE(at::cat(group.all_gather(test::own_rows(whole))).equal(whole));
  const std::vector<at::Tensor> at_last = group.gather(test::own_rows(whole), group.size() - 1);
  EXPECT_TRUE(group.rank() == group.size() - 1 ? at::cat(at_last).equal(whole) : at_last.empty());
  const std::vector<std::string> texts = group.all_gather(std::string(group.rank(), '\0'));
  for (int rank = 0; rank < group.size(); ++rank)
    EXPECT_EQ(texts.at(rank), std::string(rank, '\0'));
  if (group.size() == 1) return;
  EXPECT_THAT(test::refusal([&] { group.all_gather(at::zeros({1, group.rank() + 1})); }),
              testing::HasSubstr("another rank's differs"));
}

TEST(Group, SubgroupsWorkApart) {
  const Group& group = job_group();
  const Group half = group.split(group.rank() % 2);
  EXPECT_EQ(half.rank(), group.rank() / 2);
  EXPECT_EQ(half.job_rank(), group.rank());
  for (int round = 0; round <= group.rank() % 2; ++round) {
    for (const int member : half.all_gather(group.rank())) EXPECT_EQ(member % 2, group.rank() % 2);
  }
  EXPECT_THAT(test::refusal([&] { group.subgroup({group.size()}); }),
              testing::HasSubstr("must list the caller"));
}

TEST(Group, OneRankGoesOnlyOrFirst) {
  const Group& group = job_group();
  EXPECT_EQ(group.one_rank_only([] { return 7; }),
            group.rank() == 0 ? std::optional(7) : std::nullopt);
  EXPECT_EQ(group.one_rank_only([] {}, group.size() - 1), group.rank() == group.size() - 1);

  const test::TemporaryFolder own;
  const fs::path download = fs::path(group.broadcast(own.path().native())) / "download";
  bool was_there = false;
  group.one_rank_first([&] {
    was_there = fs::exists(download);
    if (!was_there) replace_file(download, "data", Durability::kPowerLoss);
  });
  EXPECT_EQ(was_there, group.rank() != 0);

  const auto fail_first = [&] {
    group.one_rank_first([] { throw std::domain_error("no network"); });
  };
  EXPECT_THAT(fail_first, testing::ThrowsMessage<std::exception>(testing::HasSubstr(
                              group.rank() == 0 ? "no network" : "rank 0 failed")));
}

}  // namespace
}  // namespace dtrain
