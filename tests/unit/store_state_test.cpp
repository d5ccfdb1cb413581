// Waiting. What each request answers is compared with PyTorch's server in e2e/test_store.py.
#include "rendezvous/store_state.h"

#include "tests/support.h"

namespace dtrain::store {
namespace {

using testing::ElementsAre;
using testing::IsEmpty;

class StoreStateTest : public testing::Test {
 protected:
  static constexpr ClientId kWriter = 99;

  /// The clients that are told "ready" because of this request.
  std::vector<ClientId> send(ClientId client, Request request) {
    released_.clear();
    state.handle(client, std::move(request));
    return released_;
  }

  std::vector<ClientId> set(const std::string& key) {
    return send(kWriter, {Op::kSet, {key}, {"v"}});
  }

  State state{[this](ClientId client, std::string_view reply) {
    if (reply == std::string_view("\0", 1)) released_.push_back(client);
  }};

 private:
  std::vector<ClientId> released_;
};

TEST_F(StoreStateTest, AWaitEndsWithItsLastKeyEvenIfAnEarlierOneIsGone) {
  EXPECT_THAT(send(1, {Op::kWait, {"a", "b", "a"}}), IsEmpty());
  EXPECT_THAT(set("a"), IsEmpty());
  send(kWriter, {Op::kDeleteKey, {"a"}});
  EXPECT_THAT(set("b"), ElementsAre(1));
  EXPECT_EQ(state.waiting_clients(), 0);
}

TEST_F(StoreStateTest, ACancelledWaitGetsNoLateAnswer) {
  send(1, {Op::kWait, {"a"}});
  send(2, {Op::kWait, {"a"}});
  send(3, {Op::kWait, {"a"}});
  send(1, {Op::kCancelWait});
  state.disconnect(3);
  EXPECT_THAT(set("a"), ElementsAre(2));
}

TEST_F(StoreStateTest, APushWakesOnlyTheOldestWaiter) {
  send(2, {Op::kWait, {"q"}});
  send(1, {Op::kWait, {"q"}});
  EXPECT_THAT(send(kWriter, {Op::kQueuePush, {"q"}, {"x"}}), ElementsAre(2));
  EXPECT_THAT(send(kWriter, {Op::kQueuePush, {"q"}, {"y"}}), ElementsAre(1));
}

TEST_F(StoreStateTest, AQueueWithAnItemCountsAsPresent) {
  send(kWriter, {Op::kQueuePush, {"q"}, {"x"}});
  send(1, {Op::kWait, {"q", "a"}});
  EXPECT_THAT(set("a"), ElementsAre(1));
}

TEST_F(StoreStateTest, AFailedCompareSetWakesNobody) {
  send(1, {Op::kWait, {"a"}});
  EXPECT_THAT(send(kWriter, {Op::kCompareSet, {"a"}, {"old", "new"}}), IsEmpty());
  EXPECT_THAT(send(kWriter, {Op::kCompareSet, {"a"}, {"", "new"}}), ElementsAre(1));
}

TEST_F(StoreStateTest, ABarrierOpensAtItsSizeAndStaysOpen) {
  EXPECT_THAT(send(1, {Op::kBarrier, {"b"}, {}, 3}), IsEmpty());
  EXPECT_THAT(send(kWriter, {Op::kAdd, {"b"}, {}, 0}), IsEmpty());
  EXPECT_THAT(send(2, {Op::kBarrier, {"b"}, {}, 3}), IsEmpty());
  EXPECT_THAT(send(3, {Op::kBarrier, {"b"}, {}, 3}), ElementsAre(1, 2, 3));
  EXPECT_THAT(send(1, {Op::kBarrier, {"b"}, {}, 3}), ElementsAre(1));
}

TEST_F(StoreStateTest, ASmallRequestCannotBuyAHugeReply) {
  send(kWriter, {Op::kSet, {"big"}, {std::string(kMaxValueBytes, 'x')}});
  EXPECT_THROW(send(1, {Op::kMultiGet, std::vector<std::string>(1000, "big")}), ProtocolError);
}

}  // namespace
}  // namespace dtrain::store
