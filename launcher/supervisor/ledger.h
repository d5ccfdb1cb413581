#pragma once

#include <optional>
#include <vector>

#include "launcher/clock.h"
#include "launcher/supervisor/messages.h"
#include "launcher/supervisor/verdict.h"

namespace dtrain::launch {

/// Works out a job's goodput, and what each failure cost, from what rank 0 did in each attempt.
class Ledger {
 public:
  explicit Ledger(Time job_began) : job_began_(job_began) {}

  void begin_attempt(int number, Time now);

  /// These two are about the attempt that began last.
  void note_work(const WorkDone& work, Time rank_ended);
  void note_failure(const Failure& failure);

  Accounts close(Time now) const;

  /// What another coordinator needs in order to go on with the accounts.
  struct Balance {
    double wall_seconds = 0;
    std::optional<double> first_restored;  ///< The time of the steps from before the job.
    std::vector<Accounts::Loss> losses;
  };
  Balance balance(Time now) const;
  /// Goes on from a coordinator that was lost at `lost_at`, when it had that balance.
  void adopt(const Balance& balance, Time lost_at, std::optional<Accounts::Loss> loss);

 private:
  struct Entry {
    int attempt = 0;
    // Both are the attempt's beginning if it made no step.
    Time steps_began;
    Time steps_ended;
    std::optional<WorkDone> work;
    std::optional<Accounts::Loss> loss;
  };

  Time job_began_;
  std::optional<double> first_restored_;
  std::vector<Accounts::Loss> earlier_losses_;
  std::vector<Entry> entries_;
};

}  // namespace dtrain::launch
