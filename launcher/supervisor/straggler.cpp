#include "launcher/supervisor/straggler.h"

#include <algorithm>
#include <map>

#include "dtrain/signals.h"
#include "dtrain/text.h"
#include "launcher/supervisor/collectives.h"
#include "launcher/supervisor/stacks.h"

namespace dtrain::launch {
namespace {

constexpr std::size_t kMostQuoted = 8;

Place place_of(const RankHistory& rank) {
  return rank.progress ? place_of(*rank.progress) : Place{};
}

/// An exception that the rank was in the middle of handling, as in a `finally`.
std::optional<Diagnosis> exception_of(const RankHistory& rank) {
  if (!rank.progress || rank.progress->exception.empty()) return std::nullopt;
  return diagnose({.exit_code = 1, .stderr_tail = rank.progress->exception});
}

// DDP waits for gradients inside backward(), and for buffers inside its own forward().
bool is_in_a_collective(const Place& place) {
  return !place.empty() &&
         (contains(place[0], "/torch/distributed/") || contains(place[0], "/torch/autograd/") ||
          contains(place[0], "/torch/nn/parallel/distributed.py") ||
          contains(place[0], "/horovod/"));
}

bool is_waiting_for_threads(const Place& place) {
  return !place.empty() && contains(place.back(), "/threading.py") &&
         place.back().ends_with(" in _shutdown");
}

class Suspects {
 public:
  explicit Suspects(const History& history)
      : history_(history), divergence_(find_divergence(history)) {
    for (const int rank :
         ranks_where(history, [](const auto& one) { return one.outlived_the_trouble(); })) {
      ranks_.push_back(rank);
      by_place_[place_of(at(history, rank))].push_back(rank);
      if (const auto exception = exception_of(at(history, rank))) exceptions_[rank] = *exception;
    }
    // A program may do all its work in a handler, and then that exception is no news.
    const auto is_like_the_first = [this](const auto& one) {
      return one.second.message == exceptions_.begin()->second.message;
    };
    if (exceptions_.size() > 1 && exceptions_.size() == ranks_.size() &&
        std::ranges::all_of(exceptions_, is_like_the_first))
      exceptions_.clear();
  }

  Failure conclude() const {
    const int rank = choose();
    const RankHistory& suspect = at(history_, rank);
    Failure failure = suspect.as_failure(rank);
    failure.kind = FailureKind::kHang;
    failure.exit_code = kExitHang;
    failure.context = describe_others(rank);
    failure.how = "hangs";
    if (suspect.paused_by != 0) {
      failure.how = strf("hangs: it was stopped by {}", signal_name(suspect.paused_by));
    } else if (divergence_ && divergence_->is_mismatch) {
      failure.kind = FailureKind::kMismatch;
      failure.how = "is out of step: " + divergence_->story;
    } else if (divergence_ && !suspect.outlived_the_trouble() && !suspect.diagnosis) {
      failure.kind = FailureKind::kLeftEarly;
      failure.how = "exited with status 0: " + divergence_->story;
    } else if (divergence_) {
      failure.how = "hangs: " + divergence_->story;
    } else if (!stands_out(rank)) {
      failure.how =
          "hangs, like all other ranks; none stands out, but it has been idle the longest";
      failure.is_guess = true;
    }
    add_whereabouts(rank, failure);
    return failure;
  }

 private:
  bool has_raised(int rank) const {
    return exceptions_.contains(rank) && exceptions_.at(rank).kind != FailureKind::kLostPeer;
  }

  int choose() const {
    const auto by_suspicion = [this](int one) {
      return std::pair(standing(one), -idle_seconds(one));
    };
    if (!divergence_) return std::ranges::min(ranks_, {}, by_suspicion);
    for (const int rank : ranks_) {
      // Of two ranks that disagree, it is the one that has raised that cleans up out of turn.
      if (at(history_, rank).paused_by != 0 || (divergence_->is_mismatch && has_raised(rank)))
        return rank;
    }
    return divergence_->ranks[0];
  }

  bool stands_out(int rank) const {
    return ranks_.size() == 1 || std::ranges::any_of(ranks_, [&](int other) {
             return standing(other) != standing(rank) ||
                    place_of(at(history_, other)) != place_of(at(history_, rank));
           });
  }

  void add_whereabouts(int rank, Failure& failure) const {
    const RankHistory& suspect = at(history_, rank);
    if (!suspect.outlived_the_trouble()) {
      failure.quote = suspect.diagnosis.value_or(Diagnosis{}).quote;
      return;
    }
    Place place = place_of(suspect);
    if (const auto workers = find_stuck_workers(suspect.progress.value_or(RankProgress{}));
        !workers.empty()) {
      failure.context.insert(failure.context.begin(), strf("rank {}: {}", rank, in_brief(place)));
      place = threads_in(workers[0].stack)[0];
      failure.how += strf("; its {} is stuck", describe(workers[0]));
    }
    if (is_waiting_for_threads(place)) {
      const std::vector<Place> threads = threads_in(suspect.progress.value().stacks);
      failure.how = "hangs: its script has ended, but a thread that is no daemon holds it";
      failure.is_guess = false;
      const auto own = std::find_if(threads.begin() + 1, threads.end(), [](const Place& one) {
        return find_own_frame(one, /*is_innermost_first=*/true) < one.size();
      });
      if (own != threads.end()) place = *own;
    }
    if (!place.empty()) failure.message = in_brief(place);
    failure.quote = abridge(place, kMostQuoted);
    if (!has_raised(rank)) return;
    failure.context.insert(failure.context.begin(), strf("rank {}: {}", rank, failure.message));
    failure.how += "; it is handling an exception";
    failure.message = exceptions_.at(rank).message;
    failure.quote = exceptions_.at(rank).quote;
    failure.has_raised = true;
  }

  /// Lower is more suspect.
  std::tuple<bool, int, std::int64_t, bool, std::size_t> standing(int rank) const {
    const RankHistory& one = at(history_, rank);
    const RankProgress seen = one.progress.value_or(RankProgress{});
    const Place place = place_of(one);
    const int by_exception = exceptions_.contains(rank) ? 2 : 1;
    return {one.paused_by == 0, has_raised(rank) ? 0 : by_exception, seen.phases_entered,
            seen.is_checking_in || is_in_a_collective(place) || awaited_call(seen.collectives),
            by_place_.at(place).size()};
  }

  double idle_seconds(int rank) const {
    const auto& progress = at(history_, rank).progress;
    return progress ? progress->idle_seconds : 0;
  }

  std::vector<std::string> describe_others(int suspect) const {
    constexpr std::size_t kMostGroups = 5;
    std::vector<std::string> lines;
    for (const auto& [place, group] : by_place_) {
      std::vector<int> ranks = group;
      std::erase(ranks, suspect);
      if (place.empty() || ranks.empty() || lines.size() == kMostGroups) continue;
      lines.push_back(strf("{}: {}", describe_ranks(ranks),
                           ranks.size() < group.size() ? "at the same place" : in_brief(place)));
    }
    return lines;
  }

  const History& history_;
  std::optional<Divergence> divergence_;
  std::vector<int> ranks_;
  std::map<int, Diagnosis> exceptions_;
  std::map<Place, std::vector<int>> by_place_;
};

}  // namespace

Failure find_straggler(const History& history) { return Suspects(history).conclude(); }

}  // namespace dtrain::launch
