#include "launcher/supervisor/blame.h"

#include <algorithm>
#include <csignal>

#include "dtrain/text.h"

namespace dtrain::launch {
namespace {

enum class Role { kFinished, kStopped, kVictim, kCulprit };

Role role_of(const RankHistory& rank) {
  if (!rank.end || !rank.diagnosis)
    return rank.end && !rank.was_asked_to_stop ? Role::kFinished : Role::kStopped;
  if (rank.diagnosis->kind == FailureKind::kLostPeer) return Role::kVictim;
  // A handler may end with any status it likes, so only an error of its own counts against it.
  const int status = rank.end->status();
  const bool obeyed = rank.diagnosis->kind == FailureKind::kExit || status == 128 + SIGTERM ||
                      (status == 128 + SIGKILL && !rank.end->killed_for_memory);
  return rank.was_asked_to_stop && obeyed ? Role::kStopped : Role::kCulprit;
}

class Inquiry {
 public:
  explicit Inquiry(const std::vector<RankHistory>& ranks) : ranks_(ranks) {}

  Failure conclude() const {
    Failure failure = find_cause();
    const auto others = [&](Role role) {
      std::vector<int> ranks = with_role(role);
      std::erase(ranks, failure.rank);
      return ranks;
    };
    failure.also_failed = others(Role::kCulprit);
    failure.lost_peer = others(Role::kVictim);
    failure.stopped = others(Role::kStopped);
    return failure;
  }

 private:
  const RankHistory& at(int rank) const { return ranks_[static_cast<std::size_t>(rank)]; }

  std::vector<int> with_role(Role role) const {
    std::vector<int> found;
    for (int rank = 0; rank < std::ssize(ranks_); ++rank) {
      if (role_of(at(rank)) == role) found.push_back(rank);
    }
    return found;
  }

  int first_to_end(const std::vector<int>& ranks) const {
    return std::ranges::min(ranks, {}, [this](int rank) { return at(rank).end_order; });
  }

  double recorded_at(int rank) const {
    return at(rank).diagnosis.value_or(Diagnosis{}).recorded_at;
  }

  /// An error file's time, where both have one, beats the order in which two ranks ended.
  int first_to_fail(const std::vector<int>& ranks) const {
    int first = first_to_end(ranks);
    for (const int rank : ranks) {
      if (recorded_at(rank) > 0 && recorded_at(rank) < recorded_at(first)) first = rank;
    }
    return first;
  }

  Failure own_failure(int rank) const {
    const Diagnosis diagnosis = at(rank).diagnosis.value_or(Diagnosis{});
    Failure failure = at(rank).as_failure(rank);
    failure.kind = diagnosis.kind;
    failure.how = diagnosis.how;
    failure.message = diagnosis.message;
    failure.quote = diagnosis.quote;
    failure.permanent = diagnosis.permanent;
    failure.exit_code = at(rank).end.value_or(RankEnd{.exit_code = 1}).status();
    return failure;
  }

  Failure find_cause() const {
    if (const auto culprits = with_role(Role::kCulprit); !culprits.empty()) {
      return own_failure(first_to_fail(culprits));
    }
    Failure noticed = own_failure(first_to_end(with_role(Role::kVictim)));
    if (const auto finished = with_role(Role::kFinished); !finished.empty()) {
      return left_early(first_to_end(finished), noticed);
    }
    noticed.how += " after losing a peer, and no rank showed an error of its own";
    return noticed;
  }

  Failure left_early(int rank, const Failure& noticed) const {
    Failure failure = at(rank).as_failure(rank);
    failure.kind = FailureKind::kLeftEarly;
    failure.how = "exited with status 0 while other ranks still needed it in a collective";
    failure.quote = {strf("rank {} saw: {}", noticed.rank, noticed.message)};
    failure.exit_code = noticed.exit_code;
    return failure;
  }

  const std::vector<RankHistory>& ranks_;
};

}  // namespace

Failure assign_blame(const std::vector<RankHistory>& ranks) { return Inquiry(ranks).conclude(); }

}  // namespace dtrain::launch
