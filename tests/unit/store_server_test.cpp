// The server's time limits, which are too long to wait for in an end-to-end test.
#include "rendezvous/store_server.h"

#include <boost/asio/io_context.hpp>
#include <boost/asio/ip/tcp.hpp>
#include <boost/asio/write.hpp>

#include "rendezvous/store_protocol.h"
#include "tests/support.h"

namespace dtrain::store {
namespace {

namespace asio = boost::asio;
using namespace std::chrono_literals;
using testing::HasSubstr;

TEST(StoreServer, DropsStalledAndSilentConnectionsButNotIdleOnes) {
  asio::io_context io;
  std::vector<std::string> log;
  const Server server(io, {.stall_timeout = 10ms,
                           .greeting_timeout = 500ms,
                           .log = [&](const std::string& line) { log.push_back(line); }});
  const auto connect_and_send = [&](const std::string& bytes) {
    asio::ip::tcp::socket socket(io);
    socket.connect({asio::ip::address_v4::loopback(), server.port()});
    asio::write(socket, asio::buffer(bytes));
    return socket;
  };
  const std::string greeting = encode({.op = Op::kValidate, .number = kMagic});
  auto idle = connect_and_send(greeting);
  auto stalled = connect_and_send(greeting + encode({Op::kSet, {"key"}, {"value"}}).substr(0, 10));
  const auto silent = connect_and_send("");

  while (log.size() < 2) ASSERT_EQ(io.run_one_for(30s), 1);
  EXPECT_THAT(log,
              testing::UnorderedElementsAre(HasSubstr("half-sent"), HasSubstr("sent nothing")));

  std::array<char, 4> reply{};
  boost::system::error_code error;
  stalled.read_some(asio::buffer(reply), error);
  EXPECT_EQ(error, asio::error::eof);
  asio::write(idle, asio::buffer(encode({.op = Op::kPing, .number = 7})));
  while (idle.available() == 0) ASSERT_EQ(io.run_one_for(30s), 1);
  idle.read_some(asio::buffer(reply));
  EXPECT_EQ(reply[0], 7);
}

}  // namespace
}  // namespace dtrain::store
