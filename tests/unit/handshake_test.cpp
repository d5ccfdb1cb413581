#include "runtime/ipc/handshake.h"

#include "runtime/ipc/connection.h"
#include "runtime/ipc/sockets.h"
#include "tests/support.h"

namespace dtrain::runtime {
namespace {

struct Ends {
  explicit Ends(const std::string& clients_secret = "secret")
      : client(Handshake::Side::kClient, clients_secret) {
    client.on_greeting(server.greeting());
    server.on_greeting(client.greeting());
  }

  Handshake client;
  Handshake server{Handshake::Side::kServer, "secret"};
};

TEST(Handshake, AcceptsOnlyTheNextMessageOfThePeerWithTheSecret) {
  Ends ends;
  const std::string first = ends.client.sign("one");
  const std::string second = ends.client.sign("two");
  EXPECT_EQ(Ends(ends).server.verify(second), std::nullopt);
  EXPECT_EQ(Ends(ends).client.verify(first), std::nullopt);
  EXPECT_EQ(Ends().server.verify(first), std::nullopt);
  EXPECT_EQ(ends.server.verify(first), "one");
  EXPECT_EQ(Ends(ends).server.verify(first), std::nullopt);
  EXPECT_EQ(ends.server.verify(second), "two");
  Ends with_stranger("");
  EXPECT_EQ(with_stranger.server.verify(with_stranger.client.sign("one")), std::nullopt);
}

TEST(Handshake, NoticesAnyChange) {
  Ends ends;
  const std::string frame = ends.client.sign("message");
  for (std::size_t at = 0; at < frame.size(); ++at) {
    std::string changed = frame;
    changed[at] ^= 1;
    EXPECT_EQ(Ends(ends).server.verify(changed), std::nullopt);
    EXPECT_EQ(Ends(ends).server.verify(frame.substr(0, at)), std::nullopt);
  }
}

TEST(Connection, GivesUpOnAPeerThatDoesNothing) {
  auto [near, far] = make_socket_pair();
  Connection connection(std::move(near), std::chrono::milliseconds(10));
  const auto gives_up =
      testing::ThrowsMessage<ConnectionError>(testing::StrEq("it does not answer"));
  EXPECT_THAT([&] { connection.shake_hands(Handshake::Side::kServer, "key"); }, gives_up);
  EXPECT_THAT([&] { connection.receive<int>(); }, gives_up);
  EXPECT_THAT([&] { connection.write(std::string(8 << 20, 'x')); }, gives_up);
}

}  // namespace
}  // namespace dtrain::runtime
