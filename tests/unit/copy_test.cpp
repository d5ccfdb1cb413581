#include <future>

#include "runtime/transfer/peer.h"
#include "runtime/transfer/save.h"
#include "tests/support.h"

namespace dtrain::runtime {
namespace {

TEST(Fence, ASaveWaitsForTheLeaseAndLeavesNothingIfItIsGivenUp) {
  const test::TemporaryFolder temporary;
  for (const bool is_renewed : {false, true}) {
    const auto fence = std::make_shared<Fence>();
    fence->open_until(Fence::Clock::now());
    const SaveRequest request{1, {.step = 5, .world_size = 0}, temporary.path(), {}, {}, fence};
    std::stop_source stop;
    auto save = std::async(std::launch::async, save_at_home, request, nullptr, stop.get_token());
    EXPECT_EQ(save.wait_for(std::chrono::milliseconds(50)), std::future_status::timeout);
    is_renewed ? fence->open_until(Fence::Clock::time_point::max()) : void(stop.request_stop());
    EXPECT_EQ(save.get().is_saved, is_renewed);
    EXPECT_EQ(read_directory(temporary.path()).size(), is_renewed ? 1 : 0);
  }
}

SnapshotPart copy_with_metrics(const SnapshotId& id, int attempt, const std::string& metrics) {
  SnapshotPart part{.id = id, .attempt = attempt, .files = {{0, {}}}};
  part.metrics.emplace().replace_from(0, metrics);
  return part;
}

TEST(SharedText, IsWhatAStringWouldBeAndLeavesItsCopiesAlone) {
  test::Dice dice(5);
  SharedText text;
  std::string plain;
  for (int round = 0; round < 100; ++round) {
    const auto [before, plain_before] = std::pair(text, plain);
    const std::size_t position =
        plain.size() - dice.below(std::min<std::size_t>(plain.size(), 70'000) + 1);
    const std::string end =
        dice.bytes(20) + std::string(dice.below(100'000), static_cast<char>(round));
    text.replace_from(position, end);
    plain.replace(position, std::string::npos, end);
    const std::size_t from = dice.below(plain.size() + 1);
    ASSERT_TRUE(text.from(from) == plain.substr(from));
    ASSERT_TRUE(before.from(0) == plain_before);
  }
  EXPECT_GT(text.size(), 1 << 20);
}

TEST(TransferServer, AFoldersKeyOpensNoShelf) {
  const test::TemporaryFolder temporary;
  const TransferServer server({"127.0.0.1", "127.0.0.1"}, {"key", nullptr, temporary.path()});
  EXPECT_THAT([&] { Peer(server.endpoint().node, "key").fetch_metrics(SnapshotId{"folder-a", 1}); },
              testing::ThrowsMessage<ConnectionError>(testing::HasSubstr("not served here")));
}

TEST(Shelf, ServesOnlyThoseWithTheSecretAndTakesNoPathFromThem) {
  const test::TemporaryFolder temporary;
  const auto shelf = std::make_shared<Shelf>();
  shelf->move_to(temporary.path());
  const SnapshotId id{"folder-series", 1};
  shelf->put(copy_with_metrics(id, 0, "1\n"));
  const TransferServer server({"127.0.0.1", "127.0.0.1"}, {"secret", shelf});
  const CopyEndpoint node = server.endpoint().node;
  EXPECT_EQ(Peer(node, "secret").fetch_metrics(id), "1\n");
  EXPECT_THROW(Peer(node, "guess"), ConnectionError);
  for (const char* path : {"..", "/tmp", "../../aaaaaaaaaa", ""})
    EXPECT_THROW(Peer(node, "secret").fetch_metrics(HeldCheckpoint{path}), ConnectionError) << path;
}

TEST(Shelf, EachStateKeepsItsOwnMetricsWhenTheJobGoesBack) {
  const test::TemporaryFolder temporary;
  Shelf shelf;
  shelf.move_to(temporary.path());
  const fs::path copies = shelf.copies_folder(key_of_folder("/anywhere", temporary.path()));
  fs::create_directories(copies);
  replace_file(shelf.metrics_beside(copies), "1\n2\n", Durability::kProcessCrash);
  const SnapshotPart before = copy_with_metrics({"folder-a", 3}, 0, "1\n2\n3\n");
  const SnapshotPart after = copy_with_metrics({"folder-b", 1}, 1, "1\n");
  shelf.put(before);
  EXPECT_EQ(shelf.find_metrics(after).from(0), "");
  shelf.put(after);
  EXPECT_EQ(shelf.find_metrics(after).from(0), "1\n");
  EXPECT_EQ(shelf.read_metrics(shelf.find(before.id, 0).value(), 2), "2\n3\n");
  EXPECT_EQ(shelf.read_metrics(copies / "step-00000002"), "1\n2\n");
}

}  // namespace
}  // namespace dtrain::runtime
