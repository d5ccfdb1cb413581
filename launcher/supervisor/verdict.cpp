#include "launcher/supervisor/verdict.h"

#include <algorithm>
#include <ranges>

#include "dtrain/text.h"

namespace dtrain::launch {

const char* name_of(FailureKind kind) {
  switch (kind) {
    case FailureKind::kExit:
      return "exit";
    case FailureKind::kException:
      return "exception";
    case FailureKind::kSignal:
      return "signal";
    case FailureKind::kOutOfMemory:
      return "out_of_memory";
    case FailureKind::kCannotStart:
      return "cannot_start";
    case FailureKind::kLostPeer:
      return "lost_peer";
    case FailureKind::kLeftEarly:
      return "left_early";
    case FailureKind::kHang:
      return "hang";
    case FailureKind::kRendezvous:
      return "rendezvous";
    case FailureKind::kMismatch:
      return "mismatch";
    case FailureKind::kNodeLost:
      return "node_lost";
    case FailureKind::kCheckpointLost:
      return "checkpoint_lost";
    case FailureKind::kNotFinite:
      return "not_finite";
    case FailureKind::kFinding:
      return "finding";
  }
  return "unknown";
}

const char* name_of(Verdict::Status status) {
  if (status == Verdict::Status::kSucceeded) return "succeeded";
  return status == Verdict::Status::kFailed ? "failed" : "stopped";
}

std::string Failure::subject() const {
  return strf("rank {} on {}", rank.value_or(0), printable(host));
}

std::string Failure::detail() const { return message.empty() ? how : how + ": " + message; }

std::string describe_ranks(const std::vector<int>& ranks) {
  constexpr std::size_t kMostRuns = 12;
  std::vector<std::string> runs;
  for (std::size_t first = 0, last = 0; first < ranks.size(); first = ++last) {
    if (runs.size() == kMostRuns) {
      runs.push_back(strf("and {} more", ranks.size() - first));
      break;
    }
    while (last + 1 < ranks.size() && ranks[last + 1] == ranks[last] + 1) ++last;
    runs.push_back(first == last ? std::to_string(ranks[first])
                                 : strf("{}-{}", ranks[first], ranks[last]));
  }
  return (ranks.size() == 1 ? "rank " : "ranks ") + join(runs, ", ");
}

std::string describe(const CheckFinding& finding) {
  return strf("{} at step {}, on {}: {}", printable(finding.kind), finding.step,
              describe_ranks(finding.ranks), printable(finding.message));
}

std::string describe_cause(const Failure& failure, std::string_view title) {
  constexpr std::size_t kMostSamples = 32;
  const std::string pid = failure.pid == 0 ? "" : strf(" (pid {})", failure.pid);
  std::vector<std::string> lines{
      failure.rank ? strf("  {}{}{} {}", title, failure.subject(), pid, failure.how)
                   : "  " + failure.how};
  for (const std::string& line : failure.quote) lines.push_back("    | " + line);
  std::vector<std::string> samples;
  for (const std::int64_t sample : failure.samples | std::views::take(kMostSamples))
    samples.push_back(std::to_string(sample));
  if (failure.samples.size() > kMostSamples)
    samples.push_back(strf("and {} more in summary.json", failure.samples.size() - kMostSamples));
  if (failure.step && !failure.is_guess) {
    lines.push_back(strf("  in step {}{}{}", *failure.step,
                         samples.empty() ? "" : ", with the samples ", join(samples, ", ")));
  }
  for (const std::string& line : failure.context) lines.push_back("  " + line);
  return join(lines, "\n");
}

std::string describe(const Failure& failure, int restarts) {
  std::vector<std::string> lines{
      restarts == 0 ? "the job failed" : "the job failed after " + count_of(restarts, "restart"),
      describe_cause(failure)};
  const auto list = [&](std::string_view title, const std::vector<int>& ranks) {
    if (!ranks.empty()) lines.push_back(strf("  {}: {}", title, describe_ranks(ranks)));
  };
  list("also failed", failure.also_failed);
  list("only lost a peer", failure.lost_peer);
  list("stopped by dtrain", failure.stopped);
  if (!failure.log_dir.empty()) lines.push_back("  full logs: " + printable(failure.log_dir));
  return join(lines, "\n");
}

std::string describe(const Verdict& verdict) {
  std::vector<std::string> lines;
  if (verdict.failure) lines.push_back(describe(*verdict.failure, verdict.restarts));
  if (!verdict.left_out.empty()) {
    lines.push_back(strf("{}left out, for being the root cause again and again: {}",
                         verdict.failure ? "  " : "", printable(join(verdict.left_out, ", "))));
  }
  if (!verdict.findings.empty() &&
      (!verdict.failure || verdict.failure->kind != FailureKind::kFinding)) {
    std::vector<std::string> kinds;
    std::ranges::transform(verdict.findings, std::back_inserter(kinds), &CheckFinding::kind);
    lines.push_back(strf("{}the checks have found: {} (see above)", lines.empty() ? "" : "  ",
                         printable(join(kinds, ", "))));
  }
  if (!verdict.warning.empty()) lines.push_back((lines.empty() ? "" : "  ") + verdict.warning);
  return join(lines, "\n");
}

}  // namespace dtrain::launch
