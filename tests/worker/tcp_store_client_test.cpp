// PyTorch's own C++ client, against the store of the launcher that runs these tests.
#include <torch/csrc/distributed/c10d/TCPStore.hpp>

#include "dtrain/text.h"
#include "runtime/rank/environment.h"
#include "tests/support.h"

namespace dtrain {
namespace {

using namespace std::chrono_literals;
using testing::ElementsAre;

std::vector<std::uint8_t> bytes(std::string_view text) { return {text.begin(), text.end()}; }

class TcpStoreClient : public testing::Test {
 protected:
  std::string own(std::string_view name) const { return strf("{}/{}", self.rank, name); }

  const RankEnvironment self = RankEnvironment::from(current_environment());
  c10d::TCPStore store{self.master_addr, {.port = self.master_port, .timeout = 120s}};
};

TEST_F(TcpStoreClient, ValuesAndCounters) {
  store.set(own("a"), bytes("one"));
  store.append(own("a"), bytes("two"));
  EXPECT_EQ(store.get(own("a")), bytes("onetwo"));
  EXPECT_EQ(store.compareSet(own("a"), bytes("wrong"), bytes("x")), bytes("onetwo"));
  EXPECT_EQ(store.compareSet(own("a"), bytes("onetwo"), bytes("5")), bytes("5"));
  EXPECT_EQ(store.add(own("a"), -7), -2);
  store.multiSet({own("b"), own("c")}, {bytes(""), bytes("c")});
  EXPECT_THAT(store.multiGet({own("c"), own("b")}), ElementsAre(bytes("c"), bytes("")));
  EXPECT_THAT(store.listKeys(), testing::Contains(own("b")));
  EXPECT_GE(store.getNumKeys(), 3);
  EXPECT_TRUE(store.deleteKey(own("b")));
  EXPECT_FALSE(store.check({own("a"), own("b")}));
}

TEST_F(TcpStoreClient, TheLargestValueFits) {
  const std::vector<std::uint8_t> value(8 << 20, 7);
  store.set(own("large"), value);
  EXPECT_TRUE(store.get(own("large")) == value);
}

TEST_F(TcpStoreClient, TheConnectionOutlivesATimeout) {
  EXPECT_THROW(store.wait({own("never")}, 20ms), c10::DistStoreError);
  store.set(own("never"), bytes("now"));
  EXPECT_EQ(store.get(own("never")), bytes("now"));
}

TEST_F(TcpStoreClient, RanksMeetThroughQueuesAndABarrier) {
  store.queuePush(strf("to/{}", (self.rank + 1) % self.world_size),
                  bytes(std::to_string(self.rank)));
  EXPECT_EQ(store.queuePop(strf("to/{}", self.rank), /*block=*/true),
            bytes(std::to_string((self.rank + self.world_size - 1) % self.world_size)));
  EXPECT_EQ(store.queueLen(strf("to/{}", self.rank)), 0);
  store.add("arrived", 1);
  store.barrier("gate", self.world_size, 120s);
  EXPECT_EQ(store.add("arrived", 0), self.world_size);
}

}  // namespace
}  // namespace dtrain
