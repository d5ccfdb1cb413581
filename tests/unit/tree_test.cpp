#include "runtime/storage/tree.h"

#include <future>
#include <latch>

#include "dtrain/text.h"
#include "tests/support.h"

namespace dtrain::runtime {
namespace {

using namespace std::chrono_literals;

/// Runs a thread for each rank, and returns what each returned or threw.
std::vector<std::string> on_tree(int size, Tree::Duration timeout,
                                 const std::function<std::string(Tree&)>& work) {
  std::promise<std::string> root;
  const std::shared_future<std::string> told = root.get_future();
  std::vector<std::future<std::string>> ranks(size);
  for (int rank = 0; rank < size; ++rank) {
    ranks[rank] = std::async(std::launch::async, [&, rank]() -> std::string {
      const auto broadcast = [&](const std::string& text) {
        if (rank == 0) root.set_value(text);
        return told.get();
      };
      try {
        Tree tree({rank, size, timeout, broadcast}, {"127.0.0.1", "127.0.0.1"}, [](auto&) {});
        return work(tree);
      } catch (const std::exception& error) {
        return error.what();
      }
    });
  }
  std::vector<std::string> results(size);
  std::ranges::transform(ranks, results.begin(), &std::future<std::string>::get);
  return results;
}

std::string check_in_on(Tree& tree, const std::string& subject = "the check-in") {
  return tree.exchange(subject, Tree::Wait::kForRanks, [](auto) {}, [] { return "agreed"; });
}

TEST(Tree, CarriesPartsOfAnySizeInTheOrderOfTheRanks) {
  const auto results = on_tree(5, 60s, [](Tree& tree) {
    const auto part_of = [](int rank) { return std::string(rank * 700'001UL, char('a' + rank)); };
    const std::vector<std::string> all = tree.all_gather(part_of(tree.rank()));
    for (int rank = 0; rank < 5; ++rank) EXPECT_TRUE(all.at(rank) == part_of(rank));
    EXPECT_EQ(tree.gather("x").size(), tree.rank() == 0 ? 5 : 0);
    return tree.broadcast(strf("from {}", tree.rank()));
  });
  EXPECT_THAT(results, testing::Each("from 0"));
}

TEST(Tree, AllNameARankThatHasGoneWithoutWaitingForTheTimeout) {
  const auto results = on_tree(
      4, 1h, [](Tree& tree) { return tree.rank() == 2 ? "rank 2 has gone" : check_in_on(tree); });
  EXPECT_THAT(results, testing::Each(testing::StartsWith("rank 2 has gone")));
}

TEST(Tree, AllNameARankThatDoesNotComeInTime) {
  for (const int late : {0, 2}) {
    std::latch others_have_failed(2);
    const auto results = on_tree(3, 500ms, [&](Tree& tree) -> std::string {
      if (tree.rank() == late) others_have_failed.wait();
      const std::shared_ptr<void> done(nullptr, [&](void*) {
        if (tree.rank() != late) others_have_failed.count_down();
      });
      return check_in_on(tree);
    });
    EXPECT_EQ(results[1], strf("rank {} did not come to the check-in within 0.5 s", late));
    EXPECT_EQ(results[2 - late], results[1]);
  }
}

TEST(Tree, RanksThatMakeDifferentCallsAreToldSo) {
  const auto results = on_tree(
      2, 60s, [](Tree& tree) { return check_in_on(tree, tree.rank() == 0 ? "a save" : "a step"); });
  EXPECT_THAT(results[0], testing::HasSubstr("rank 1 is at a step while rank 0 is at a save"));
  EXPECT_NE(results[1], "agreed");
}

}  // namespace
}  // namespace dtrain::runtime
