#include "runtime/ipc/wire.h"

#include "launcher/process/keeper_messages.h"
#include "tests/support.h"

namespace dtrain {
namespace {

using launch::keeper::Request;
using launch::keeper::Start;

Request random_start(test::Dice& dice) {
  Start start{.attempt = -static_cast<int>(dice.below(5)), .local_rank = 7};
  while (!dice.one_in(4)) start.command.push_back(dice.bytes(20));
  while (!dice.one_in(4)) start.environment[dice.bytes(5)] = dice.bytes(20);
  return start;
}

TEST(Wire, AnyBytesSurviveTheTrip) {
  test::Dice dice(3);
  for (int round = 0; round < 200; ++round) {
    const Request sent = random_start(dice);
    const auto received = std::get<Start>(wire::decode<Request>(wire::encode(sent)));
    EXPECT_EQ(received.attempt, std::get<Start>(sent).attempt);
    EXPECT_EQ(received.command, std::get<Start>(sent).command);
    EXPECT_EQ(received.environment, std::get<Start>(sent).environment);
  }
}

TEST(Wire, AMessageThatIsCutOrPaddedIsRefused) {
  test::Dice dice(4);
  const std::string bytes = wire::encode(random_start(dice));
  for (std::size_t size = 0; size < bytes.size(); ++size) {
    EXPECT_THROW(wire::decode<Request>(bytes.substr(0, size)), wire::MalformedMessage);
  }
  EXPECT_THROW(wire::decode<Request>(bytes + "x"), wire::MalformedMessage);
}

TEST(Wire, AHugeCountIsNotBelieved) {
  const std::string huge = wire::encode(std::uint64_t{1} << 60);
  EXPECT_THROW(wire::decode<std::vector<std::string>>(huge), wire::MalformedMessage);
  EXPECT_THROW(wire::decode<std::string>(huge), wire::MalformedMessage);
  EXPECT_THROW(wire::decode<Request>(huge), wire::MalformedMessage);
}

}  // namespace
}  // namespace dtrain
