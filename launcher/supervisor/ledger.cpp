#include "launcher/supervisor/ledger.h"

#include <algorithm>

namespace dtrain::launch {
namespace {

/// How much of the time up to the end of `earlier` went into steps before `first_step`. Without the
/// optimizer's own count, no step is taken to have been repeated.
double time_kept(const WorkDone& earlier, std::int64_t first_step) {
  const double reached = earlier.restored + earlier.added;
  const auto steps = earlier.steps.value_or(WorkDone::Steps{});
  if (first_step == 0 || steps.first == 0) return reached;
  if (first_step == 1) return 0;
  const std::int64_t repeated = std::max<std::int64_t>(steps.first + steps.count - first_step, 0);
  // Its clock began at the end of its first step.
  const double each =
      earlier.added / static_cast<double>(std::max<std::int64_t>(steps.count - 1, 1));
  return std::max(reached - (static_cast<double>(repeated) * each), 0.0);
}

}  // namespace

void Ledger::begin_attempt(int number, Time now) { entries_.push_back({number, now, now}); }

void Ledger::note_work(const WorkDone& work, Time rank_ended) {
  Entry& entry = entries_.back();
  const auto earlier = std::ranges::find_if(entries_.rbegin() + 1, entries_.rend(),
                                            [](const Entry& one) { return one.work.has_value(); });
  entry.work = work;
  if (work.steps && earlier != entries_.rend())
    entry.work->restored = time_kept(earlier->work.value_or(WorkDone{}), work.steps->first);
  entry.steps_began = rank_ended - from_seconds(work.since_first_step);
  entry.steps_ended = rank_ended - from_seconds(work.since_last_step);
}

void Ledger::note_failure(const Failure& failure) {
  entries_.back().loss = {entries_.back().attempt, failure.rank, failure.kind};
}

Accounts Ledger::close(Time now) const {
  Accounts accounts{.wall_seconds = to_seconds(now - job_began_), .losses = earlier_losses_};
  const auto has_work = [](const Entry& entry) { return entry.work.has_value(); };
  const auto first = std::ranges::find_if(entries_, has_work);
  for (auto entry = entries_.begin(); entry != entries_.end(); ++entry) {
    const auto next = std::next(entry);
    double repeated = 0;
    if (entry->work) {
      const double reached = entry->work->restored + entry->work->added;
      accounts.useful_seconds =
          std::max(reached - first_restored_.value_or(first->work->restored), 0.0);
      if (!entry->work->steps)
        accounts.saving_seconds = accounts.saving_seconds.value_or(0) + entry->work->saving;
      const auto heir = std::find_if(next, entries_.end(), has_work);
      if (heir != entries_.end()) repeated = std::max(reached - heir->work->restored, 0.0);
    }
    if (!entry->loss) continue;
    accounts.losses.push_back(*entry->loss);
    if (first == entries_.end()) continue;
    const Time recovered = next == entries_.end() ? now : next->steps_began;
    accounts.losses.back().seconds = to_seconds(recovered - entry->steps_ended) + repeated;
  }
  return accounts;
}

Ledger::Balance Ledger::balance(Time now) const {
  Balance balance{to_seconds(now - job_began_), first_restored_, close(now).losses};
  for (const Entry& entry : entries_) {
    if (entry.work && !balance.first_restored) balance.first_restored = entry.work->restored;
  }
  // Rank 0 tells of its work only when it ends, but the first attempt of a run restores nothing.
  if (!balance.first_restored && !entries_.empty() && entries_[0].attempt == 0)
    balance.first_restored = 0;
  return balance;
}

void Ledger::adopt(const Balance& balance, Time lost_at, std::optional<Accounts::Loss> loss) {
  job_began_ = lost_at - from_seconds(balance.wall_seconds);
  first_restored_ = balance.first_restored;
  earlier_losses_ = balance.losses;
  entries_.clear();
  if (loss) entries_.push_back({loss->attempt, lost_at, lost_at, std::nullopt, loss});
}

}  // namespace dtrain::launch
