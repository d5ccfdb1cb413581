#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <vector>

#include "dtrain/files.h"

namespace dtrain::detail {

/// The memory that the ranks of one node share: two slots for each, and a barrier. It is a file
/// without a name, so it vanishes with the last of them however they end.
///
/// Work goes in rounds: fill your own slot, `meet`, read the others'. Rounds use the two slots in
/// turn, so nobody overwrites what a slower rank still reads.
class Segment {
 public:
  /// Small enough to stay in the cache between being written and read.
  static constexpr std::size_t kSlotBytes = 256 << 10;
  static constexpr const char* kFileName = "dtrain-collectives";

  /// Reserves all of the memory now. Throws std::system_error.
  static void reserve(int file, int members);

  /// Throws std::system_error. All members must have done this before any of them meets.
  Segment(UniqueFd file, int member, std::vector<int> job_ranks, std::chrono::milliseconds timeout);
  ~Segment();
  Segment(const Segment&) = delete;
  Segment& operator=(const Segment&) = delete;

  int member() const { return member_; }
  int size() const { return static_cast<int>(job_ranks_.size()); }

  /// `signature` describes the collective; `meet` fails if another member's differs.
  void begin_round(std::uint64_t signature);

  std::byte* slot(int member) const;

  /// A barrier. Throws if a member has ended, has given up, or does not come in time.
  void meet();

  /// Makes the others' `meet` throw.
  void give_up();

 private:
  struct Header;
  struct Seat;

  static std::size_t slots_offset(int members);
  static std::size_t total_bytes(int members);
  Header& header() const;
  Seat& seat(int member) const;
  bool has_opened() const;
  void wait();
  void check_on_the_others(bool is_overdue);
  [[noreturn]] void fail(const std::string& reason);

  UniqueFd file_;
  int member_;
  std::vector<int> job_ranks_;
  std::chrono::milliseconds timeout_;
  std::byte* memory_ = nullptr;
  std::uint32_t meetings_ = 0;
  std::size_t side_ = 0;
};

}  // namespace dtrain::detail
