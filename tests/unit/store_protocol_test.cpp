#include "rendezvous/store_protocol.h"

#include "tests/support.h"

namespace dtrain::store {
namespace {

using namespace std::string_literals;
using testing::HasSubstr;

std::string greeting() { return encode({.op = Op::kValidate, .number = kMagic}); }

Request random_request(test::Dice& dice) {
  const std::string key = dice.bytes(6);
  const auto number = static_cast<std::int64_t>(dice.below(1000));
  Request many{.op = dice.one_in(2) ? Op::kMultiSet : Op::kWait};
  while (!dice.one_in(3)) {
    many.keys.push_back(dice.bytes(6));
    if (many.op == Op::kMultiSet) many.values.push_back(dice.bytes(30));
  }
  const std::vector<Request> choices{many,
                                     {Op::kSet, {key}, {dice.bytes(30)}},
                                     {Op::kCompareSet, {key}, {dice.bytes(2), dice.bytes(2)}},
                                     {Op::kAdd, {key}, {}, -number},
                                     {Op::kQueuePop, {key}},
                                     {Op::kPing, {}, {}, number},
                                     {Op::kCancelWait}};
  return choices[dice.below(choices.size())];
}

std::string complaint_about(const std::string& bytes) {
  Decoder decoder;
  std::string_view rest = bytes;
  try {
    while (decoder.next(rest)) {
    }
  } catch (const ProtocolError& error) {
    return error.what();
  }
  return "(accepted)";
}

std::string with_lengths(Op op, const std::vector<std::size_t>& lengths) {
  std::string bytes = greeting() + static_cast<char>(op);
  for (const std::size_t length : lengths) append_i64(bytes, static_cast<std::int64_t>(length));
  return bytes;
}

TEST(StoreDecoder, ReadsTheBytesThatPyTorchOpensWith) {
  const std::string bytes = "\x00\xce\xf7\x85\x3c\x0d\x2a\x00\x00\x00"s;
  std::string_view rest = bytes;
  EXPECT_EQ(Decoder().next(rest), (Request{.op = Op::kPing, .number = 42}));
}

TEST(StoreDecoder, GivesTheSameRequestsHoweverTheBytesAreCut) {
  test::Dice dice(9);
  for (int round = 0; round < 100; ++round) {
    std::vector<Request> sent;
    std::string bytes = greeting();
    while (sent.size() < 30) bytes += encode(sent.emplace_back(random_request(dice)));

    Decoder decoder;
    std::vector<Request> received;
    for (std::string_view rest = bytes; !rest.empty();) {
      std::string_view piece = rest.substr(0, dice.below(20));
      rest.remove_prefix(piece.size());
      while (auto request = decoder.next(piece)) received.push_back(*request);
    }
    EXPECT_EQ(received, sent);
    EXPECT_FALSE(decoder.inside_request());
  }
}

TEST(StoreDecoder, RefusesStrangersAtTheFirstByte) {
  EXPECT_THAT(complaint_about("G"), HasSubstr("not a TCPStore client"));
  EXPECT_THAT(complaint_about("\0\0\0\0\0"s), HasSubstr("magic"));
  EXPECT_THAT(complaint_about(greeting() + greeting()), HasSubstr("second VALIDATE"));
  EXPECT_THAT(complaint_about(greeting() + "\x13"), HasSubstr("unknown opcode 19"));
}

TEST(StoreDecoder, NamesAnOldPyTorchWhateverItAsksFirst) {
  for (const char opcode : "\0\1\2\3\4\5\7\10\11\12"s) {
    std::string bytes(1, opcode);
    append_string(bytes, "init/");
    EXPECT_THAT(complaint_about(bytes), HasSubstr("PyTorch 2.1 or older"));
  }
  EXPECT_THAT(complaint_about("\3\0\0\x2b\x26"s), HasSubstr("not a TCPStore client"));
}

TEST(StoreDecoder, RefusesLengthsJustOverTheLimits) {
  EXPECT_EQ(complaint_about(with_lengths(Op::kGet, {kMaxKeyBytes})), "(accepted)");
  EXPECT_THAT(complaint_about(with_lengths(Op::kGet, {kMaxKeyBytes + 1})),
              HasSubstr("a key of 8193"));
  EXPECT_EQ(complaint_about(with_lengths(Op::kSet, {0, kMaxValueBytes})), "(accepted)");
  EXPECT_THAT(complaint_about(with_lengths(Op::kSet, {0, kMaxValueBytes + 1})),
              HasSubstr("a value of"));
  EXPECT_EQ(complaint_about(with_lengths(Op::kWait, {kMaxKeys})), "(accepted)");
  EXPECT_THAT(complaint_about(with_lengths(Op::kWait, {kMaxKeys + 1})),
              HasSubstr("keys in one request"));
}

}  // namespace
}  // namespace dtrain::store
