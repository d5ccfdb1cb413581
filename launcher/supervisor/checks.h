#pragma once

#include <map>
#include <set>
#include <string>
#include <vector>

#include "launcher/clock.h"
#include "launcher/supervisor/messages.h"
#include "launcher/supervisor/verdict.h"

namespace dtrain::launch {

/// Turns what the ranks' probes have seen into findings, one of each kind in a job. It compares
/// their fingerprints, so the ranks need no collective for that. It does no I/O.
class Checks {
 public:
  void begin_attempt(int world_size);

  void on_report(const RankFinding& report, Time now);
  void on_report(const RankFingerprints& report);

  /// The findings that have become complete. At kNever no rank has anything to add.
  std::vector<CheckFinding> take_due(Time now);
  Time deadline() const;

  const std::vector<CheckFinding>& found() const { return found_; }
  /// Those of an earlier coordinator.
  void adopt(const std::vector<CheckFinding>& findings) { found_ = findings; }

 private:
  struct Pending {
    CheckFinding finding;
    Time due;
  };
  using ByRank = std::map<int, RankFingerprints>;

  bool is_found(const std::string& kind) const;
  void compare_replicas(const ByRank& ranks);
  void compare_inputs(const ByRank& ranks);

  int world_size_ = 0;
  std::map<std::string, Pending> pending_;  // by kind
  /// By what they are of, and then by their number, until all members have sent theirs.
  std::map<std::pair<std::string, std::vector<int>>, std::map<std::int64_t, ByRank>> fingerprints_;
  std::vector<CheckFinding> found_;
};

}  // namespace dtrain::launch
