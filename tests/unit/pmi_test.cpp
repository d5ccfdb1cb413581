#include "rendezvous/pmi.h"

#include "dtrain/text.h"
#include "rendezvous/store_protocol.h"
#include "tests/support.h"

namespace dtrain::store {
namespace {

using testing::HasSubstr;

class Pmi : public testing::Test {
 protected:
  std::string ask(ClientId client, std::string_view bytes) {
    if (!sessions_.contains(client)) sessions_[client] = state_.open(client);
    while (!bytes.empty()) sessions_[client]->receive(bytes);
    return std::exchange(replies_[client], "");
  }

  std::string refusal(ClientId client, std::string_view bytes) try {
    return ask(client, bytes);
  } catch (const ProtocolError& error) {
    sessions_.erase(client);
    return error.what();
  }

  void join_all() {
    for (ClientId rank = 0; rank < 5; ++rank) ask(rank, strf("cmd=initack pmiid={}\n", rank));
  }

  std::map<ClientId, std::string> replies_;
  std::vector<std::pair<int, std::int64_t>> aborts_;
  PmiState state_{{2, 2, 1},
                  [this](ClientId client, std::string_view reply) { replies_[client] += reply; },
                  [this](int rank, std::int64_t code) { aborts_.emplace_back(rank, code); }};
  std::map<ClientId, std::unique_ptr<Session>> sessions_;
};

TEST_F(Pmi, ARankLearnsItsPlaceHoweverItsBytesAreCut) {
  test::Dice dice(3);
  for (int round = 0; round < 50; ++round) {
    std::string_view rest = "cmd=initack pmiid=3\ncmd=get kvsname=k key=PMI_process_mapping\n";
    std::string replies;
    while (!rest.empty()) {
      const std::size_t count = 1 + dice.below(rest.size());
      replies += ask(9, std::exchange(rest, rest.substr(count)).substr(0, count));
    }
    EXPECT_EQ(replies,
              "cmd=initack\ncmd=set size=5\ncmd=set rank=3\ncmd=set debug=0\n"
              "cmd=get_result rc=0 msg=success value=(vector,(0,2,2),(2,1,1))\n");
    sessions_.clear();
  }
}

TEST_F(Pmi, TheBarrierOpensForAllAtOnceAndCountsARankOnce) {
  join_all();
  for (int round = 0; round < 2; ++round) {
    for (const ClientId rank : {0, 0, 1, 2, 3}) EXPECT_EQ(ask(rank, "cmd=barrier_in\n"), "");
    EXPECT_EQ(ask(4, "cmd=barrier_in\n"), "cmd=barrier_out\n");
    for (const ClientId rank : {0, 1, 2, 3}) EXPECT_EQ(ask(rank, ""), "cmd=barrier_out\n");
  }
}

TEST_F(Pmi, KeysAreSharedWithinTheirLimits) {
  join_all();
  EXPECT_THAT(ask(1, "cmd=get key=a\n"), HasSubstr("rc=-1"));
  EXPECT_THAT(ask(0, "cmd=put key=a value=x=y\n"), HasSubstr("rc=0"));
  EXPECT_EQ(ask(1, "cmd=get key=a\n"), "cmd=get_result rc=0 msg=success value=x=y\n");
  const auto put = [&](std::size_t key, std::size_t value) {
    return ask(0,
               strf("cmd=put key={} value={}\n", std::string(key, 'k'), std::string(value, 'v')));
  };
  EXPECT_THAT(put(kMaxPmiKeyBytes, kMaxPmiValueBytes), HasSubstr("rc=0"));
  EXPECT_THAT(put(kMaxPmiKeyBytes + 1, 1), HasSubstr("rc=-1"));
  EXPECT_THAT(put(1, kMaxPmiValueBytes + 1), HasSubstr("rc=-1"));
  EXPECT_THAT(refusal(0, std::string(kMaxPmiLineBytes + 1, 'x')), HasSubstr("over 4096 bytes"));
}

TEST_F(Pmi, StrangersAndSecondProcessesAreRefused) {
  EXPECT_THAT(refusal(7, "cmd=get key=a\n"), HasSubstr("initack"));
  EXPECT_THAT(refusal(7, "cmd=initack pmiid=5\n"), HasSubstr("the job has 5 ranks"));
  EXPECT_FALSE(state_.has_been_used());
  join_all();
  EXPECT_THAT(refusal(7, "cmd=initack pmiid=1\n"), HasSubstr("a second process of rank 1"));
  EXPECT_THAT(refusal(2, "mcmd=spawn\n"), HasSubstr("MPI_Comm_spawn is not served"));
}

TEST_F(Pmi, ItKnowsHowEachRankHasEnded) {
  join_all();
  EXPECT_EQ(ask(0, "cmd=finalize\n"), "cmd=finalize_ack\n");
  EXPECT_EQ(ask(2, "cmd=abort exitcode=7\n"), "");
  sessions_.clear();
  EXPECT_FALSE(state_.has_deserted(0));
  EXPECT_TRUE(state_.has_deserted(1));
  EXPECT_THAT(aborts_, testing::ElementsAre(std::pair(2, 7)));
}

}  // namespace
}  // namespace dtrain::store
