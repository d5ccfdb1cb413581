#include <future>

#include "runtime/checkpoint/save.h"
#include "runtime/copy/peer.h"
#include "runtime/listener.h"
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

TEST(Shelf, ServesOnlyThoseWithTheSecretAndTakesNoPathFromThem) {
  const test::TemporaryFolder temporary;
  const auto shelf = std::make_shared<Shelf>();
  shelf->move_to(temporary.path());
  const std::string folder = key_of_folder("/anywhere", temporary.path());
  shelf->put_metrics(folder, 0, 0, "1\n");
  const Listener listener("127.0.0.1", [shelf](Connection client) {
    serve_shelf(*shelf, key_for_copies("secret"), std::move(client));
  });
  const CopyEndpoint node{"127.0.0.1", listener.port()};
  EXPECT_EQ(Peer(node, key_for_copies("secret")).fetch_metrics(folder), "1\n");
  EXPECT_THROW(Peer(node, key_for_copies("guess")), ConnectionError);
  for (const char* path : {"..", "/tmp", "../../aaaaaaaaaa", ""})
    EXPECT_THROW(Peer(node, key_for_copies("secret")).fetch_metrics(path), ConnectionError) << path;
}

TEST(Shelf, MetricsNeverFallBehindWithinAnAttempt) {
  Shelf shelf;
  shelf.move_to("/run");
  const std::string folder = key_of_folder("/anywhere", "/run");
  shelf.put_metrics(folder, 0, 0, "1\n");
  shelf.extend_metrics(folder, "1\n2\n3\n");
  shelf.put_metrics(folder, 0, 2, "2\n");
  EXPECT_EQ(shelf.read_metrics(folder, 0), "1\n2\n3\n");
  EXPECT_EQ(shelf.count_metrics(folder, 1), 0);
  shelf.put_metrics(folder, 1, 0, "1\n");
  EXPECT_EQ(shelf.read_metrics(folder, 0), "1\n");
}

}  // namespace
}  // namespace dtrain::runtime
