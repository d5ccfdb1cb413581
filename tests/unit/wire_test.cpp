#include "runtime/ipc/wire.h"

#include "launcher/agent/probe_messages.h"
#include "launcher/process/keeper_messages.h"
#include "launcher/role/election.h"
#include "runtime/ipc/fields.h"
#include "runtime/ipc/inbox.h"
#include "runtime/storage/channel.h"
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

TEST(Inbox, GivesEachFrameItsOwnDescriptorsHoweverTheBytesArrive) {
  test::Dice dice(6);
  const auto [writing, reading] = make_socket_pair();
  Inbox inbox;
  for (int round = 0; round < 200; ++round) {
    const std::string message = dice.bytes(40);
    std::vector<UniqueFd> descriptors(dice.below(3));
    for (UniqueFd& one : descriptors) one = duplicate(writing.get());
    const std::string frame = wire::frame(message, descriptors.size());
    const std::size_t cut = 1 + dice.below(frame.size() - 1);
    send_with_descriptors(writing.get(), frame.substr(0, cut), descriptors);
    inbox.read_from(reading.get(), /*waits=*/false);
    ASSERT_FALSE(inbox.take_frame());
    send_all(writing.get(), frame.substr(cut));
    const Inbox::Message taken = inbox.await_frame(reading.get()).value();
    ASSERT_EQ(taken.bytes, message);
    ASSERT_EQ(taken.descriptors.size(), descriptors.size());
  }
}

TEST(Inbox, RefusesALineThatIsTooLongBeforeItsEnd) {
  const auto [writing, reading] = make_socket_pair();
  Inbox inbox;
  send_all(writing.get(), "1234\n\n12345");
  inbox.read_from(reading.get(), /*waits=*/true);
  EXPECT_EQ(inbox.take_line(4).value().bytes, "1234");
  EXPECT_EQ(inbox.take_line(4).value().bytes, "");
  EXPECT_THROW(inbox.take_line(4), wire::MalformedMessage);
}

TEST(Fields, ALineBecomesTheStructThatItNamesOrIsRefused) {
  using namespace launch::probe;
  const auto ending = std::get<Ending>(read_message<Message>(
      R"({"type": "Ending", "error": {"message": "no"}, "incident": {"samples": [4, 2]}, "x": 1})"));
  EXPECT_EQ(ending.status, 1);
  EXPECT_EQ(ending.error.value().message, "no");
  EXPECT_THAT(ending.incident.samples, testing::ElementsAre(4, 2));
  EXPECT_FALSE(ending.collectives);
  for (const char* line : {"", "[]", "{}", R"({"type": 1})", R"({"type": "ing"})",
                           R"({"type": "Pace", "data_wait": "long"})"})
    EXPECT_THROW(read_message<Message>(line), wire::MalformedMessage) << line;
}

TEST(Fields, AStoredRecordNeedsEveryField) {
  using launch::role::Notice;
  const Json whole = json_of(Notice{"leader", "instance", {"10.0.0.1"}, 29400});
  EXPECT_EQ(json_of(read_record<Notice>(whole)), whole);
  for (const auto& field : whole.items()) {
    Json damaged = whole;
    damaged[field.key()] = nullptr;
    EXPECT_EQ(read_record<Notice>(damaged).has_value(), field.key() == "exit_code") << damaged;
    damaged[field.key()] = Json::object();
    EXPECT_FALSE(read_record<Notice>(damaged)) << damaged;
    damaged.erase(field.key());
    EXPECT_FALSE(read_record<Notice>(damaged)) << damaged;
  }
  for (const char* text : {"", "null", "[]", "7"})
    EXPECT_FALSE(read_record<Notice>(parse_shallow(text))) << text;
}

TEST(Channel, WaitsForAnAgentThatStillAnswersButNotForASilentOne) {
  using namespace runtime;
  auto [ours, agents] = make_socket_pair();
  const auto rank = make_channel(std::move(ours), std::chrono::milliseconds(20));
  EXPECT_THROW(rank->receive(/*waits=*/true), ConnectionError);
  const auto asked =
      wire::decode<channel::Request>(Inbox().await_frame(agents.get()).value().bytes);
  EXPECT_TRUE(std::holds_alternative<channel::Recall>(asked));
  send_all(agents.get(), wire::frame(wire::encode(channel::Reply(channel::Owners()))));
  EXPECT_TRUE(rank->receive(/*waits=*/true));
}

}  // namespace
}  // namespace dtrain
