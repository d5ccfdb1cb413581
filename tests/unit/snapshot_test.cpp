#include <cmath>
#include <set>

#include "runtime/snapshot/finite.h"
#include "runtime/snapshot/frozen.h"
#include "runtime/snapshot/slot_table.h"
#include "tests/support.h"

namespace dtrain::runtime {
namespace {

/// Two ranks that fill slots, die and come back, under a supervisor that commits and saves.
class SlotModel {
 public:
  explicit SlotModel(unsigned seed) : dice_(seed) { restart(); }

  void step() {
    const std::size_t event = dice_.below(10);
    if (event < 5) fill();
    if (event == 5 && reading_ == 0 && table_.committed() > 0)
      table_.begin_reading(reading_ = table_.committed());
    if (event == 6 && reading_ > 0) table_.end_reading(std::exchange(reading_, 0));
    if (event == 7 && dice_.one_in(3)) restart();
    if (event > 7 && table_.has_pending()) table_.commit(last_);
    lend();
  }

  int filled() const { return static_cast<int>(last_); }

 private:
  void restart() {
    for (const auto& entry : lent_) table_.remove_client(entry.first);
    table_.drop_pending();
    lent_.clear();
    for (const int rank : {0, 1}) {
      table_.add_client(++last_client_, rank);
      lent_[last_client_] = {};
    }
    lend();
  }

  void fill() {
    if (std::ranges::any_of(lent_, [](const auto& entry) { return entry.second.empty(); })) return;
    ++last_;
    for (auto& [client, slots] : lent_) {
      content_[slots.back()] = last_;
      EXPECT_TRUE(table_.fill(client, slots.back(), last_));
      EXPECT_FALSE(table_.fill(client, slots.back(), last_));
      slots.pop_back();
    }
  }

  void lend() {
    for (const auto& [client, slot] : table_.lend()) {
      lent_.at(client).push_back(slot);
      content_[slot] = -1;  // the rank may write to it at any time
    }
    EXPECT_LE(content_.size(), 4);
    for (const std::int64_t needed : {table_.committed(), reading_}) {
      if (needed == 0) continue;
      EXPECT_EQ(table_.slots_of(needed).size(), 2);
      for (const auto& entry : table_.slots_of(needed)) EXPECT_EQ(content_[entry.second], needed);
    }
  }

  test::Dice dice_;
  SlotTable table_;
  std::map<int, std::vector<int>> lent_;
  std::map<int, std::int64_t> content_;
  int last_client_ = 0;
  std::int64_t last_ = 0;
  std::int64_t reading_ = 0;
};

TEST(SlotTable, NeverLendsASlotThatIsCommittedOrBeingReadAndNeverRunsDry) {
  for (unsigned seed = 0; seed < 50; ++seed) {
    SlotModel model(seed);
    for (int step = 0; step < 300; ++step) model.step();
    EXPECT_GT(model.filled(), 10) << "seed " << seed;
  }
}

TEST(Finite, ACopyIsExactAndFindsANumberAtAnyPlaceAndAlignment) {
  test::Dice dice(2);
  for (int round = 0; round < 300; ++round) {
    std::vector<float> numbers(1 + dice.below(round % 2 == 0 ? 40 : 40'000));
    for (float& number : numbers) number = static_cast<float>(dice.below(1000)) - 500;
    const std::size_t from_edge = dice.below(std::min<std::size_t>(numbers.size(), 20));
    const std::array places{from_edge, numbers.size() - 1 - from_edge, numbers.size() / 2};
    const bool is_spoiled = dice.below(2) == 0;
    if (is_spoiled) numbers[places.at(dice.below(3))] = std::numeric_limits<float>::infinity();
    const std::string_view bytes(reinterpret_cast<char*>(numbers.data()), 4 * numbers.size());
    std::string memory(bytes.size() + 128, '#');
    const std::size_t offset = 4 * dice.below(16);
    const std::span to = std::span(memory).subspan(offset, bytes.size());
    EXPECT_EQ(copy_if_finite(bytes, to, formats::Element::kF32), !is_spoiled);
    EXPECT_TRUE(copy_if_finite(bytes, to, std::nullopt));
    EXPECT_EQ(memory, std::string(offset, '#').append(bytes).append(128 - offset, '#'));
  }
}

TEST(Finite, AgreesWithTheStandardLibraryWhereverTheNumberLies) {
  test::Dice dice(1);
  const auto check = [&]<class Number>(Number, formats::Element element) {
    using Limits = std::numeric_limits<Number>;
    for (const Number special : {Limits::max(), -Limits::max(), Limits::denorm_min(),
                                 Limits::infinity(), -Limits::infinity(), Limits::quiet_NaN()}) {
      std::vector<Number> numbers(1 + dice.below(100), Number(-1.5));
      numbers[dice.below(numbers.size())] = special;
      const std::string_view bytes(reinterpret_cast<char*>(numbers.data()),
                                   numbers.size() * sizeof(Number));
      EXPECT_EQ(is_finite(element, bytes), std::isfinite(special)) << special;
    }
  };
  check(float{}, formats::Element::kF32);
  check(double{}, formats::Element::kF64);
  EXPECT_TRUE(is_finite(formats::Element::kF16, "\xff\xfb"));
  EXPECT_FALSE(is_finite(formats::Element::kF16, "\x01\xfc"));
  EXPECT_TRUE(is_finite(formats::Element::kBf16, "\x7f\x7f"));
  EXPECT_FALSE(is_finite(formats::Element::kBf16, "\x80\x7f"));
  EXPECT_TRUE(is_finite(formats::Element::kI16, "\xff\xff"));
}

TEST(FrozenSets, WhatChangesThawsAloneAndRestsEverLongerBeforeItFreezesAgain) {
  const TensorType type{formats::Element::kU8, {1 << 20}};
  const auto tensor = [&](const char* name, HeldTensor::Rest rest) {
    return HeldTensor{.name = name, .type = type, .region = Region::all_of(type), .rest = rest};
  };
  const Share share({tensor("model/base", HeldTensor::Rest::kFrozenParameter),
                     tensor("model/head", HeldTensor::Rest::kChanges),
                     tensor("teacher/weight", HeldTensor::Rest::kFrozenParameter)},
                    {});
  FrozenSets frozen;
  frozen.follow(share);
  std::string story;
  std::set<std::string> bases;
  std::set<std::string> teachers;
  for (const std::uint64_t teacher : {1, 1, 2, 2, 2, 3, 3, 3, 3}) {
    frozen.update(share, {7, std::nullopt, teacher}, /*is_for_disk=*/true);
    story += frozen.changing().size() == 1 ? "F" : "-";
    bases.insert(frozen.sets().front().digest);
    if (frozen.sets().size() == 2) teachers.insert(frozen.sets().back().digest);
  }
  EXPECT_EQ(story, "FF-FF--FF");
  EXPECT_EQ(bases.size(), 1);
  EXPECT_EQ(teachers.size(), 3);
}

}  // namespace
}  // namespace dtrain::runtime
