#include "dtrain/config/launch_syntax.h"

#include "dtrain/text.h"
#include "tests/support.h"

namespace dtrain::config {
namespace {

TEST(LaunchSyntax, EndpointsKeepHostAndPort) {
  test::Dice dice(12);
  for (int round = 0; round < 300; ++round) {
    const bool is_v6 = dice.one_in(2);
    const std::string host = is_v6 ? "fe80::" + dice.text(4, "09af") : "h" + dice.text(8, "a1.-");
    const auto port = static_cast<std::uint16_t>(dice.below(65536));
    const Endpoint full = parse_endpoint(strf("{}:{}", is_v6 ? "[" + host + "]" : host, port));
    EXPECT_EQ(full.host, host);
    EXPECT_EQ(full.port, port);
    EXPECT_EQ(parse_endpoint(host).host, host);
    EXPECT_EQ(parse_endpoint(host).port, std::nullopt);
  }
  for (const char* bad : {":80", "host:", "host:65536", "http://host:1", "[::1"}) {
    EXPECT_THROW(parse_endpoint(bad), InputError) << bad;
  }
}

TEST(LaunchSyntax, NodeRanges) {
  EXPECT_EQ(parse_node_range("3").min, 3);
  EXPECT_EQ(parse_node_range("1:4").max, 4);
  for (const char* bad : {"0", "2:1", "1:", "1:2:3", "x"})
    EXPECT_THROW(parse_node_range(bad), InputError) << bad;
}

TEST(LaunchSyntax, StreamsByRankAllowRanksBeyondNine) {
  EXPECT_EQ(parse_stream_choice("2").of(5), 2);
  EXPECT_EQ(parse_stream_choice("0:1,12:3").of(12), 3);
  EXPECT_EQ(parse_stream_choice("0:1,12:3").of(1), 0);
  for (const char* bad : {"4", "0:4", "0:", "a:1"})
    EXPECT_THROW(parse_stream_choice(bad), InputError) << bad;
}

TEST(LaunchSyntax, RendezvousKeysAreHonouredOrRefused) {
  const RendezvousTuning tuning =
      parse_rendezvous_tuning("join_timeout=5, keep_alive_interval=2,is_host=1");
  EXPECT_EQ(tuning.join_timeout, 5);
  EXPECT_EQ(tuning.heartbeat_timeout, 6);
  EXPECT_EQ(tuning.is_host, true);
  EXPECT_THAT(test::refusal([] { parse_rendezvous_tuning("store_type=file"); }),
              testing::HasSubstr("store_type=file"));
}

}  // namespace
}  // namespace dtrain::config
