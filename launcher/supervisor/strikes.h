#pragma once

#include <algorithm>

#include "launcher/supervisor/roster.h"
#include "launcher/supervisor/verdict.h"

namespace dtrain::launch {

/// Counts how often in a row one node has been the root cause. It does no I/O.
class Strikes {
 public:
  /// `nodes` are those of the attempt. A failure that ranks of several nodes share is the
  /// program's, and one that is only a guess counts against nobody.
  void note(const Failure& failure, const std::vector<Node>& nodes) {
    std::string name;
    for (int first = 0; const Node& node : nodes) {
      const auto is_there = [&](int rank) { return rank >= first && rank < first + node.ranks; };
      if (!failure.is_guess && is_there(failure.rank.value_or(-1)) &&
          std::ranges::all_of(failure.also_failed, is_there))
        name = node.name;
      first += node.ranks;
    }
    count_ = name == name_ ? count_ + 1 : 1;
    name_ = name;
  }

  /// Twice may be chance, unless only one more try is left.
  bool is_out(bool is_last_try) const { return !name_.empty() && count_ >= (is_last_try ? 2 : 3); }
  const std::string& name() const { return name_; }
  int count() const { return count_; }

 private:
  std::string name_;
  int count_ = 0;
};

}  // namespace dtrain::launch
