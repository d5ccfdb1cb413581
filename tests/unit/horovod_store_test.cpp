#include "rendezvous/horovod_store.h"

#include "dtrain/text.h"
#include "rendezvous/store_protocol.h"
#include "tests/support.h"

namespace dtrain::store {
namespace {

class HorovodStore : public testing::Test {
 protected:
  /// Returns the reply's status and body.
  std::string exchange(std::string_view bytes) {
    const auto session = state_.open(0);
    try {
      while (!bytes.empty() && session->stage() != Session::Stage::kOver) {
        std::string_view piece = bytes.substr(0, 1 + dice_.below(bytes.size()));
        bytes.remove_prefix(piece.size());
        session->receive(piece);
      }
    } catch (const ProtocolError& error) {
      complaint_ = error.what();
    }
    const std::string reply = std::exchange(reply_, "");
    return reply.empty() ? "" : reply.substr(9, 3) + reply.substr(reply.find("\r\n\r\n") + 4);
  }

  std::string ask(const std::string& line, const std::string& body = "") {
    return exchange(strf("{} HTTP/1.1\r\nContent-Length: {}\r\n\r\n{}", line, body.size(), body));
  }

  test::Dice dice_{5};
  std::string reply_;
  std::string complaint_;
  HorovodState state_{[this](ClientId, std::string_view reply) { reply_ += reply; }, 4096};
};

TEST_F(HorovodStore, AnyBytesComeBackHoweverTheRequestIsCut) {
  EXPECT_EQ(ask("GET /global/0"), "404");
  for (int round = 0; round < 200; ++round) {
    const std::string value = dice_.bytes(round % 10 == 0 ? 0 : 300);
    EXPECT_EQ(ask("PUT /global/0", value), "200");
    EXPECT_EQ(ask("GET /global/0"), "200" + value);
  }
}

TEST_F(HorovodStore, AScopeIsEmptiedOnceAllOfItsMembersAreDone) {
  for (const char* path : {"/a/0", "/a/1", "/a/rank_1", "/b/0"}) ask(strf("PUT {}", path), "x");
  for (const char* path : {"/a/0", "/a/0", "/a/7"}) EXPECT_EQ(ask(strf("DELETE {}", path)), "200");
  EXPECT_EQ(ask("GET /a/0"), "200x");
  ask("DELETE /a/1");
  EXPECT_EQ(ask("GET /a/rank_1"), "404");
  EXPECT_EQ(ask("GET /b/0"), "200x");
  ask("DELETE /b/0");
  EXPECT_EQ(state_.stored_bytes(), 0);
}

TEST_F(HorovodStore, WhatBreaksALimitOrTheProtocolIsRefused) {
  EXPECT_EQ(ask("GET /short"), "400");
  EXPECT_EQ(ask("POST /a/b"), "400");
  EXPECT_EQ(ask("GET /a/" + std::string(kMaxHttpHeaderBytes, 'b')), "400");
  EXPECT_EQ(exchange(strf("PUT /a/b HTTP/1.1\r\nContent-Length: {}\r\n\r\n", kMaxValueBytes + 1)),
            "413");
  EXPECT_EQ(ask("PUT /a/b", std::string(4096, 'x')), "507");
  EXPECT_EQ(ask("GET /rank_and_size/host:0"), "501");
  EXPECT_THAT(complaint_, testing::HasSubstr("elastic Horovod is not served"));
  EXPECT_EQ(state_.stored_bytes(), 0);
}

}  // namespace
}  // namespace dtrain::store
