#include "launcher/supervisor/blame.h"

#include <algorithm>
#include <csignal>

#include "dtrain/text.h"
#include "launcher/supervisor/collectives.h"
#include "launcher/supervisor/straggler.h"

namespace dtrain::launch {
namespace {

enum class Role { kFinished, kStopped, kVictim, kCulprit };

Role role_of(const RankHistory& rank) {
  if (!rank.end || !rank.diagnosis)
    return rank.outlived_the_trouble() ? Role::kStopped : Role::kFinished;
  if (rank.diagnosis->kind == FailureKind::kLostPeer) return Role::kVictim;
  // A handler may end with any status it likes, so only an error of its own counts against it.
  const int status = rank.end->status();
  const bool obeyed = rank.diagnosis->kind == FailureKind::kExit || status == 0 ||
                      status == 128 + SIGTERM ||
                      (status == 128 + SIGKILL && !rank.end->killed_for_memory);
  return rank.was_asked_to_stop && obeyed ? Role::kStopped : Role::kCulprit;
}

bool refuses_local_rank(const std::string& line) {
  return contains(line, "error: ") &&
         (contains(line, "--local-rank") || contains(line, "--local_rank"));
}

std::int64_t steps_of(const RankHistory& rank) {
  return rank.end && rank.end->work && rank.end->work->steps ? rank.end->work->steps->count : 0;
}

class Inquiry {
 public:
  explicit Inquiry(const History& history) : history_(history) {}

  Failure conclude() const {
    Failure failure = find_cause();
    const auto others = [&](Role role) {
      std::vector<int> ranks = with_role(role);
      std::erase(ranks, failure.rank.value_or(-1));
      return ranks;
    };
    failure.also_failed = others(Role::kCulprit);
    failure.lost_peer = others(Role::kVictim);
    failure.stopped = others(Role::kStopped);
    return failure;
  }

 private:
  std::vector<int> with_role(Role role) const {
    return ranks_where(history_, [role](const RankHistory& rank) { return role_of(rank) == role; });
  }

  std::vector<int> unprompted(Role role) const {
    return ranks_where(history_, [role](const RankHistory& rank) {
      return role_of(rank) == role && !rank.was_asked_to_stop;
    });
  }

  Diagnosis diagnosis_of(int rank) const {
    return at(history_, rank).diagnosis.value_or(Diagnosis{});
  }

  int first_to_end(const std::vector<int>& ranks) const {
    return std::ranges::min(ranks, {}, [this](int rank) { return at(history_, rank).end_order; });
  }

  /// An error file's time, where both have one, beats the order in which two ranks ended.
  int first_to_fail(std::vector<int> ranks) const {
    // A rank that trains inside a handler drags that old exception into the loss of its peer.
    const auto lost_peer_later = [this](int rank) { return diagnosis_of(rank).lost_peer_later; };
    if (!std::ranges::all_of(ranks, lost_peer_later)) std::erase_if(ranks, lost_peer_later);
    const auto lacks_origin = [this](int rank) {
      return diagnosis_of(rank).incident.origin.empty();
    };
    if (!std::ranges::all_of(ranks, lacks_origin)) std::erase_if(ranks, lacks_origin);
    int first = first_to_end(ranks);
    for (const int rank : ranks) {
      const double time = diagnosis_of(rank).recorded_at;
      if (time > 0 && time < diagnosis_of(first).recorded_at) first = rank;
    }
    return first;
  }

  Failure own_failure(int rank) const {
    const Diagnosis diagnosis = diagnosis_of(rank);
    const RankEnd end = at(history_, rank).end.value_or(RankEnd{});
    Failure failure = at(history_, rank).as_failure(rank);
    failure.kind = diagnosis.kind;
    failure.how = diagnosis.how;
    failure.message = diagnosis.message;
    failure.quote = diagnosis.quote;
    failure.permanent = diagnosis.permanent;
    failure.exit_code = std::max(end.status(), 1);
    failure.error_file = end.error_file;
    const Incident& incident = diagnosis.incident;
    failure.step = incident.step;
    failure.samples = incident.samples;
    failure.is_repeatable = incident.is_repeatable;
    failure.is_guess = incident.is_not_finite && incident.origin.empty();
    if (!incident.advice.empty()) failure.context.push_back(printable(incident.advice));
    if (std::ranges::any_of(diagnosis.quote, refuses_local_rank)) {
      failure.context.emplace_back(
          "if the script wants --local_rank, leave --local-rank out and put "
          "'--local_rank=${local_rank}' after its name, or have it read LOCAL_RANK");
    }
    return failure;
  }

  Failure find_cause() const {
    const std::vector<int> culprits = with_role(Role::kCulprit);
    if (!unprompted(Role::kCulprit).empty()) return own_failure(first_to_fail(culprits));
    const std::vector<int> victims = unprompted(Role::kVictim);
    if (victims.empty()) return with_exception_first(find_straggler(history_));

    const Failure noticed = own_failure(first_to_end(victims));
    const std::vector<int> survivors =
        ranks_where(history_, [](const auto& rank) { return rank.outlived_the_trouble(); });
    const bool timed_out =
        std::ranges::any_of(victims, [this](int rank) { return diagnosis_of(rank).timed_out; });
    const bool is_paused = std::ranges::any_of(
        survivors, [this](int rank) { return at(history_, rank).paused_by != 0; });
    const auto divergence = find_divergence(history_);
    if (is_paused || (divergence && divergence->is_mismatch) ||
        (timed_out && (divergence || !survivors.empty())))
      return with_exception_first(as_seen_by(noticed, find_straggler(history_)));
    if (const auto finished = with_role(Role::kFinished); !finished.empty()) {
      const int rank = first_to_end(finished);
      if (auto surplus = surplus_collective(noticed, finished)) return *surplus;
      return left_early(at(history_, rank).as_failure(rank), "exited with status 0", noticed);
    }
    if (!culprits.empty()) return own_failure(first_to_fail(culprits));
    if (const Failure suspect = survivors.empty() ? Failure{} : find_straggler(history_);
        survivors.size() == 1 || suspect.has_raised) {
      return with_exception_first(
          left_early(suspect, "closed its connections but kept running,", noticed));
    }
    Failure failure = noticed;
    failure.how += " after losing a peer, and no rank showed an error of its own";
    return failure;
  }

  /// The rank that was left waiting is the odd one if most have finished, or if it waited at a
  /// barrier after as many steps as they took.
  std::optional<Failure> surplus_collective(Failure waiter,
                                            const std::vector<int>& finished) const {
    const RankHistory& rank = at(history_, waiter.rank.value_or(0));
    const auto call = awaited_call(log_of(rank));
    const bool is_after_same_steps = call && call->name == "barrier" && steps_of(rank) > 0 &&
                                     steps_of(rank) == steps_of(at(history_, finished[0]));
    const std::size_t waiters = history_.size() - finished.size();
    if (finished.size() < waiters + (is_after_same_steps ? 0 : 1)) return std::nullopt;
    waiter.kind = FailureKind::kMismatch;
    waiter.how = strf("is out of step: it called {}, but {} had finished without that",
                      call ? describe(*call) : "a collective", describe_ranks(finished));
    waiter.context.emplace_back(
        "every rank must make the same collective calls, barriers included");
    return waiter;
  }

  static Failure as_seen_by(const Failure& victim, Failure cause) {
    const std::string seen = strf("rank {} saw: {}", victim.rank.value_or(0), victim.message);
    cause.context.push_back(seen);
    if (cause.is_guess) cause.message = seen;
    if (cause.kind != FailureKind::kHang) cause.exit_code = victim.exit_code;
    return cause;
  }

  /// A rank that leaves, or calls the wrong collective, as it cleans up has failed by its
  /// exception.
  static Failure with_exception_first(Failure failure) {
    if (!failure.has_raised || failure.kind == FailureKind::kHang) return failure;
    failure.kind = FailureKind::kException;
    failure.how = "raised an exception, and was still cleaning up when the other ranks missed it";
    failure.exit_code = 1;
    return failure;
  }

  static Failure left_early(Failure failure, std::string_view how, const Failure& victim) {
    failure.kind = FailureKind::kLeftEarly;
    failure.how = strf("{} while other ranks still needed it in a collective", how);
    failure.exit_code = victim.exit_code;
    return as_seen_by(victim, std::move(failure));
  }

  const History& history_;
};

}  // namespace

bool has_own_failure(const History& history) {
  return std::ranges::any_of(history, [](const auto& rank) {
    return role_of(rank) == Role::kCulprit && !rank.was_asked_to_stop;
  });
}

Failure assign_blame(const History& history) { return Inquiry(history).conclude(); }

}  // namespace dtrain::launch
