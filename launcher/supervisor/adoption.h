#pragma once

#include <algorithm>

#include "launcher/supervisor/lease.h"
#include "launcher/supervisor/succession.h"

namespace dtrain::launch {

/// Decides when a coordinator that takes a job over may begin its first attempt. It does no I/O.
class Adoption {
 public:
  /// An election has made sure that the lost coordinator's leases have run out.
  Adoption(LeaseTerms terms, bool was_elected, Time began)
      : terms_(terms), was_elected_(was_elected), began_(began) {}

  /// Returns whether this node knows of a later state than those before it.
  bool on_return(const Succession& account, Time now) {
    const JobState& state = account.state;
    returned_ += account.was_coordinator ? 0 : 1;
    all_saw_it_end_ = all_saw_it_end_ && account.saw_it_end;
    heard_at_ = std::max(heard_at_, now - from_seconds(account.seconds_since_heard));
    const std::pair version(state.next_attempt, state.restarts);
    if (version <= version_) return false;
    version_ = version;
    awaited_ = state.nodes - 1;
    has_begun_ = state.has_begun;
    return true;
  }

  bool have_all_returned() const { return returned_ >= awaited_; }
  /// The job may have had other nodes since any of these last heard of it.
  bool is_out_of_date() const { return heard_at_ + terms_.loyalty() < began_; }
  bool has_begun() const { return has_begun_; }

  /// Until then the lost coordinator, or a node that is missing, may still be running ranks.
  Time safe_from() const {
    const bool is_over = was_elected_ || (have_all_returned() && all_saw_it_end_);
    // Those that are here may have been cut off long ago, while others ran until this one began.
    return is_over ? Time()
                   : std::max(heard_at_ + terms_.loyalty(),
                              began_ + terms_.timeout + terms_.ping_interval());
  }

 private:
  LeaseTerms terms_;
  bool was_elected_;
  Time began_;
  std::pair<int, int> version_{-1, -1};
  int awaited_ = 0;
  int returned_ = 0;
  bool has_begun_ = false;
  bool all_saw_it_end_ = true;
  Time heard_at_ = Time::min();
};

}  // namespace dtrain::launch
