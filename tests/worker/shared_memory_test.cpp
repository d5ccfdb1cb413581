#include <cstdlib>
#include <numeric>

#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>
#include <torch/utils.h>

#include "tests/support.h"
#include "tests/worker/job_group.h"

namespace dtrain {
namespace {

using test::job_group;

std::vector<int> first_ranks(int count) {
  std::vector<int> ranks(count);
  std::iota(ranks.begin(), ranks.end(), 0);
  return ranks;
}

/// Small whole numbers, whose sums and products no type rounds.
at::Tensor exact_values(std::int64_t count, at::ScalarType type) {
  return at::randint(1, 3, {count}).to(type);
}

template <class Collective>
void expect_same(const Group& ours, const Group& gloo, const at::Tensor& input,
                 const Collective& collective) {
  const at::Tensor found = collective(ours, input.clone());
  EXPECT_TRUE(found.equal(collective(gloo, input.clone())))
      << input.toString() << input.sizes() << " on " << ours.size();
}

void compare_with_gloo(const Group& ours, const Group& gloo) {
  const auto reduce = [](Reduction reduction) {
    return [reduction](const Group& group, at::Tensor tensor) {
      group.all_reduce(tensor, reduction);
      return tensor;
    };
  };
  for (const auto type : {at::kFloat, at::kDouble, at::kHalf, at::kBFloat16, at::kByte, at::kChar,
                          at::kInt, at::kLong}) {
    for (const Reduction reduction :
         {Reduction::kSum, Reduction::kProduct, Reduction::kMin, Reduction::kMax})
      expect_same(ours, gloo, exact_values(type == at::kByte ? 70'001 : 9001, type),
                  reduce(reduction));
  }
  // Around the size of a slot, and of a rank's share of one.
  for (const std::int64_t count : {0, 1, 17, 65'535, 65'536, 65'537, 200'003}) {
    const at::Tensor input = exact_values(count, at::kFloat);
    expect_same(ours, gloo, input, reduce(Reduction::kSum));
    expect_same(ours, gloo, input, [](const Group& group, at::Tensor tensor) {
      group.broadcast(tensor, group.size() - 1);
      return tensor;
    });
    expect_same(ours, gloo, input, [](const Group& group, const at::Tensor& tensor) {
      return at::cat(group.all_gather(tensor));
    });
    if (count == 0) continue;
    expect_same(
        ours, gloo, exact_values(count * ours.size(), at::kFloat),
        [count](const Group& group, at::Tensor tensor) {
          at::Tensor own = at::empty({count});
          group.process_group()->getDefaultBackend()->_reduce_scatter_base(own, tensor)->wait();
          return own;
        });
    ours.barrier();
  }
}

TEST(SharedMemory, AgreesWithGlooOnEveryNumberOfRanks) {
  torch::manual_seed(static_cast<std::uint64_t>(job_group().rank()));
  const Group gloo = Group::from_environment({.backend = Backend::kGloo});
  ASSERT_EQ(job_group().backend_name(), "shared memory");
  ASSERT_EQ(gloo.backend_name(), "gloo");
  for (int size = job_group().size(); size > job_group().rank(); --size)
    compare_with_gloo(job_group().subgroup(first_ranks(size)), gloo.subgroup(first_ranks(size)));
  job_group().barrier();
}

TEST(SharedMemory, AgreesWithGlooAcrossUnevenNodes) {
  if (job_group().size() < 3) GTEST_SKIP();
  ::setenv("GROUP_RANK", job_group().rank() == 1 ? "1" : (job_group().rank() < 4 ? "0" : "2"), 1);
  const Group nodes = Group::from_environment();
  ::setenv("GROUP_RANK", "0", 1);
  ASSERT_EQ(nodes.backend_name(), "shared memory and gloo");
  compare_with_gloo(nodes, Group::from_environment({.backend = Backend::kGloo}));
}

TEST(SharedMemory, SumsInTheOrderOfTheRanksWhateverTheSize) {
  torch::manual_seed(static_cast<std::uint64_t>(job_group().rank()));
  for (const std::int64_t count : {100, 300'000}) {
    const at::Tensor own = at::randn({count});
    const std::vector<at::Tensor> all = job_group().all_gather(own);
    job_group().all_reduce(own);
    EXPECT_TRUE(own.equal(std::accumulate(all.begin() + 1, all.end(), all[0])));
  }
}

TEST(SharedMemory, AMismatchOrAMissingPeerIsAnErrorAndNoHang) {
  if (job_group().size() < 2) GTEST_SKIP();
  const auto throws = [](const char* words) {
    return testing::ThrowsMessage<std::exception>(testing::ContainsRegex(words));
  };
  const std::vector<int> all = first_ranks(job_group().size());
  const bool is_odd = job_group().rank() == 1;

  const Group mismatched = job_group().subgroup(all);
  EXPECT_THAT([&] { mismatched.all_reduce(at::zeros({is_odd ? 3 : 4})); },
              throws("another collective"));

  std::optional<Group> left = job_group().subgroup(all);
  if (is_odd) {
    left.reset();
  } else {
    EXPECT_THAT([&] { left->barrier(); }, throws("connection closed by peer"));
  }

  job_group().barrier();
  if (job_group().rank() > 1) return job_group().barrier();
  const Group impatient = job_group().subgroup({0, 1}, std::chrono::seconds(2));
  if (!is_odd) {
    EXPECT_THAT([&] { impatient.barrier(); }, throws("timed out .* waiting for rank 1"));
  }
  job_group().barrier();
}

}  // namespace
}  // namespace dtrain
