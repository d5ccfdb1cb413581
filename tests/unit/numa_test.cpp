#include "launcher/plan/numa.h"

#include "tests/support.h"

namespace dtrain::launch {
namespace {

using Plan = std::vector<std::vector<int>>;

// One socket of two nodes, each of two cores with a cache of their own and two hardware threads.
Topology machine(std::vector<int> gpu_nodes = {}) {
  Topology topology{.gpu_nodes = std::move(gpu_nodes)};
  for (int id = 0; id < 8; ++id)
    topology.cpus.push_back({.id = id, .node = id % 4 / 2, .core = id % 4, .cache = id % 4});
  return topology;
}

TEST(Numa, ARankGoesWhereItsGpuIs) {
  EXPECT_EQ(plan_cpus(machine({1, 0}), NumaBinding::kNode, 2), (Plan{{2, 3, 6, 7}, {0, 1, 4, 5}}));
  EXPECT_EQ(plan_cpus(machine({1}), NumaBinding::kSocket, 1), (Plan{{0, 1, 2, 3, 4, 5, 6, 7}}));
  EXPECT_EQ(plan_cpus(machine({1, 1, 1}), NumaBinding::kCoreComplex, 3),
            (Plan{{2, 6}, {3, 7}, {2, 6}}));
}

TEST(Numa, ExclusiveRanksShareNoCore) {
  EXPECT_EQ(plan_cpus(machine(), NumaBinding::kExclusive, 3), (Plan{{0, 4}, {1, 5}, {2, 3, 6, 7}}));
  EXPECT_THAT(test::refusal([] { plan_cpus(machine({0, 0, 0}), NumaBinding::kExclusive, 3); }),
              testing::HasSubstr("node 0 has 2 cores for 3 ranks"));
}

}  // namespace
}  // namespace dtrain::launch
