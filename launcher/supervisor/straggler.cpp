#include "launcher/supervisor/straggler.h"

#include <algorithm>
#include <map>

#include "dtrain/signals.h"
#include "dtrain/text.h"
#include "runtime/progress.h"

namespace dtrain::launch {
namespace {

/// Where a rank is, innermost first: a Python stack, or a reported step and phase. May be empty.
using Place = std::vector<std::string>;

/// faulthandler lists the main thread last. A forked rank has our own frames below the program's.
Place main_thread_frames(const std::string& dump) {
  Place frames;
  for (const std::string& line : split(dump, '\n')) {
    if (line.ends_with("(most recent call first):")) frames.clear();
    if (line.starts_with("  File ")) frames.push_back(printable(trim(line)));
  }
  frames.erase(std::ranges::find_if(
                   frames, [](const auto& frame) { return contains(frame, "/dtrain_program.py"); }),
               frames.end());
  return frames;
}

Place place_of(const RankHistory& rank) {
  if (!rank.progress) return {};
  const RankProgress& seen = *rank.progress;
  if (seen.phases_entered == 0) return main_thread_frames(seen.stacks);
  return {seen.step == 0 ? describe(seen.phase)
                         : strf("at step {}, {}", seen.step, describe(seen.phase))};
}

// DDP waits for gradients inside backward(), and for buffers inside its own forward().
bool is_in_a_collective(const Place& place) {
  return !place.empty() &&
         (contains(place[0], "/torch/distributed/") || contains(place[0], "/torch/autograd/") ||
          contains(place[0], "/torch/nn/parallel/distributed.py"));
}

/// The innermost frame, and the innermost of the program's own if that is another.
std::string in_brief(const Place& place) {
  const auto own =
      std::ranges::find_if(place, [](const auto& frame) { return !contains(frame, "-packages/"); });
  if (own == place.end() || own == place.begin()) return place[0];
  return strf("in {}, called from {}", place[0].substr(place[0].rfind(' ') + 1), *own);
}

class Suspects {
 public:
  explicit Suspects(const History& history) : history_(history) {
    for (const int rank :
         ranks_where(history, [](const auto& one) { return one.outlived_the_trouble(); })) {
      ranks_.push_back(rank);
      by_place_[place_of(at(history, rank))].push_back(rank);
    }
  }

  Failure conclude() const {
    const int rank = std::ranges::min(
        ranks_, {}, [this](int one) { return std::pair(standing(one), -idle_seconds(one)); });
    const RankHistory& suspect = at(history_, rank);
    const Place place = place_of(suspect);
    const bool stands_out =
        ranks_.size() == 1 || std::ranges::any_of(ranks_, [&](int other) {
          return standing(other) != standing(rank) || place_of(at(history_, other)) != place;
        });
    Failure failure = suspect.as_failure(rank);
    failure.kind = FailureKind::kHang;
    failure.exit_code = kExitHang;
    if (suspect.paused_by != 0) {
      failure.how = strf("hangs: it was stopped by {}", signal_name(suspect.paused_by));
    } else if (stands_out) {
      failure.how = "hangs";
    } else {
      failure.how =
          "hangs, as do all other ranks; none stands out, but it has been idle the longest";
    }
    if (!place.empty()) failure.message = in_brief(place);
    failure.quote.assign(place.begin(),
                         place.begin() + std::min<std::ptrdiff_t>(std::ssize(place), 8));
    failure.context = describe_others(rank);
    return failure;
  }

 private:
  /// Lower is more suspect.
  std::tuple<bool, std::int64_t, bool, std::size_t> standing(int rank) const {
    const RankHistory& one = at(history_, rank);
    const Place place = place_of(one);
    return {one.paused_by == 0, one.progress ? one.progress->phases_entered : 0,
            is_in_a_collective(place), by_place_.at(place).size()};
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
  std::vector<int> ranks_;
  std::map<Place, std::vector<int>> by_place_;
};

}  // namespace

Failure find_straggler(const History& history) { return Suspects(history).conclude(); }

}  // namespace dtrain::launch
