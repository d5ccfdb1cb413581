#include "launcher/agent/inspector.h"

#include <algorithm>

namespace dtrain::launch {

bool Inspector::ask(Depth depth) {
  if (depth == Depth::kCollectives) gpus_.refresh();
  bool may_answer = gpus_.is_reading();
  for (const auto& rank : ranks_) may_answer = rank->probes().ask(depth) || may_answer;
  return may_answer;
}

void Inspector::force_stacks() {
  for (const auto& rank : ranks_) rank->probes().force_stacks();
}

std::pair<std::size_t, bool> Inspector::measure_answers() {
  std::size_t bytes = 0;
  bool all_have_answered = !gpus_.is_reading();
  for (const auto& rank : ranks_) {
    bytes += rank->probes().stack_bytes();
    all_have_answered = all_have_answered && rank->probes().has_answered();
  }
  return {bytes, all_have_answered};
}

RanksInspected Inspector::report(int attempt, Depth depth) {
  // Imports and compilation are silent, so until the job first shows progress, being busy is
  // enough.
  const bool cpu_counts = std::ranges::none_of(
      ranks_, [](const auto& rank) { return rank->activity().has_shown_progress(Clock::now()); });
  RanksInspected report{attempt, depth};
  for (int local_rank = 0; local_rank < std::ssize(ranks_); ++local_rank) {
    LocalRank& rank = *ranks_.begin()[local_rank];
    if (rank.has_ended()) continue;
    RankProgress& seen = report.ranks.emplace_back(rank.inspect(depth, cpu_counts));
    seen.is_attended = seen.is_attended || keyboard_.is_attended(local_rank);
    seen.standby_bytes = standbys_.memory_of(local_rank);
    if (depth == Depth::kProgress) continue;
    rank.probes().take_answers(seen);
    seen.gpu = gpus_.use_of(rank.pid());
  }
  return report;
}

}  // namespace dtrain::launch
