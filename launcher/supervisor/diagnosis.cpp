#include "launcher/supervisor/diagnosis.h"

#include <algorithm>
#include <array>
#include <csignal>
#include <map>

#include "dtrain/signals.h"
#include "dtrain/text.h"
#include "launcher/supervisor/tracebacks.h"

namespace dtrain::launch {
namespace {

using namespace tracebacks;

// A reset connection counts only if it was the process group's: a failed download is a rank's own.
bool names_transport(const std::string& line) {
  return contains_any(line, {"gloo/", "gloo::", "gloo connect", "nccl", "c10d", "tcpstore",
                             "torch.distributed.dist"});
}

bool says_peer_is_silent(const std::string& line) {
  return contains_any(line, {"wait timeout after", "collective operation timeout",
                             "to pass monitoredbarrier", "timeout caused pair closure"}) ||
         (names_transport(line) &&
          contains_any(line, {"timed out", "socket timeout", "connect timeout"}));
}

bool says_peer_is_gone(const std::string& line) {
  return contains_any(
             line,
             {"connection closed by peer [", "ncclremoteerror", "remote process exited",
              // A long line loses its middle, as when a communication hook has wrapped the error.
              "check the logs of the remote worker",
              "horovod has been shut down. this was caused by an exception on one of the ranks",
              "jax distributed service detected fatal errors"}) ||
         (names_transport(line) &&
          contains_any(
              line, {"connection closed", "connection reset", "connection refused", "broken pipe",
                     "socket closed", "unexpectedly closed", "failed to recv"}));
}

bool says_peer_sent_too_much(const std::string& line) {
  return contains(line, "op.preamble.length <= op.nbytes");
}

bool says_memory_ran_out(const std::string& line) {
  return line.starts_with("memoryerror") ||
         contains_any(
             line, {"outofmemoryerror", "arraymemoryerror", "std::bad_alloc", "cuda out of memory",
                    "cuda error: out of memory", "defaultcpuallocator: can't allocate memory"});
}

bool any_line(const Lines& lines, bool (*says)(const std::string&)) {
  return std::ranges::any_of(lines, says, to_lower);
}

/// NCCL's watchdog aborts its rank, and this message is all that is left of the flight recorder.
std::optional<CollectiveLog> read_nccl_timeout(const std::string& text) {
  const std::size_t work = text.rfind("WorkNCCL(SeqNum=");
  const std::size_t group = text.rfind("PG GUID ");
  if (work == std::string::npos || group == std::string::npos) return std::nullopt;
  const auto word_after = [&](std::string_view label, std::size_t from) {
    const std::size_t start =
        std::min(text.find(label, from), text.size() - label.size()) + label.size();
    return text.substr(start, text.find_first_of(",() \n", start) - start);
  };
  static const std::map<std::string, std::string> kNames{
      {"ALLREDUCE", "all_reduce"},
      {"BROADCAST", "broadcast"},
      {"REDUCE", "reduce"},
      {"ALLGATHER", "all_gather"},
      {"REDUCE_SCATTER", "reduce_scatter"},
      {"_ALLGATHER_BASE", "all_gather_into_tensor"},
      {"_REDUCE_SCATTER_BASE", "reduce_scatter_tensor"}};
  const auto name = kNames.find(word_after("OpType=", work));
  if (name == kNames.end()) return std::nullopt;
  const CollectiveLog::Call call{to_integer(word_after("SeqNum=", work)).value_or(0), name->second,
                                 to_integer(word_after("NumelIn=", work)).value_or(0)};
  return CollectiveLog{{{word_after("PG GUID ", group), "nccl", {}, {call}}}};
}

/// The signal that ended the program. Behind a shell, a status of 128 plus the signal tells of it.
int deadly_signal(const RankEnd& end) {
  constexpr std::array kUnhandled{SIGKILL, SIGSEGV, SIGBUS, SIGILL, SIGFPE, SIGABRT};
  const bool is_relayed = std::ranges::find(kUnhandled, end.exit_code - 128) != kUnhandled.end();
  return is_relayed ? end.exit_code - 128 : end.signal;
}

/// MPICH aborts with an error code of its own, and gives this class to a failure of its transport.
bool has_lost_mpi_peer(const RankEnd& end) {
  constexpr std::int64_t kClassBits = 127;
  constexpr std::int64_t kOtherError = 15;
  return end.abort_code > 255 && (*end.abort_code & kClassBits) == kOtherError;
}

std::string how_it_ended(const RankEnd& end) {
  if (end.abort_code) return strf("called MPI_Abort with the code {}", *end.abort_code);
  if (end.signal != 0) return "was killed by " + signal_name(end.signal);
  const int signal = deadly_signal(end);
  return strf("exited with status {}{}", end.exit_code,
              signal != 0 ? strf(" (128 + {})", signal_name(signal)) : "");
}

/// The traceback that a rank printed, if that is what it ended of.
std::optional<Finding> find_printed_exception(const RankEnd& end, const Lines& lines) {
  constexpr std::size_t kMostLinesAfter = 6;
  const int signal = deadly_signal(end);
  if (signal != 0 && signal != SIGABRT) return std::nullopt;
  std::optional<Finding> finding = find_exception(lines);
  if (!end.probed) {
    // Python ends with 1 after an exception, or aborts on the way out. After any other end, a
    // traceback further up is one that the program had dealt with.
    const bool may_have_raised = end.exit_code == 1 || signal == SIGABRT;
    return finding && (may_have_raised || finding->lines_after == 0) ? finding : std::nullopt;
  }
  if (!end.probed->exit_message.empty() || (signal != 0 && !end.probed->has_failed))
    return std::nullopt;
  for (const Stream stream : {Stream::kErr, Stream::kOut}) {
    if (stream == Stream::kOut) finding = find_exception(readable_lines(end.probed->stdout_tail));
    const bool may_trail = end.status() == 1 || signal == SIGABRT;
    if (finding && finding->lines_after <= (may_trail ? kMostLinesAfter : 0) &&
        !end.probed->stepped_after_output[stream])
      return finding;
  }
  return std::nullopt;
}

/// What a rank that raised nothing last said.
Finding find_last_words(const RankEnd& end, const Lines& lines) {
  if (!end.probed) return from_last_words(lines);
  if (!end.probed->exit_message.empty())
    return from_last_words(readable_lines(end.probed->exit_message));
  if (!lines.empty() && !end.probed->stepped_after_output.err) return from_last_words(lines);
  const bool spoke_last = deadly_signal(end) == 0 && !end.probed->stepped_after_output.out;
  Finding finding =
      from_last_words(spoke_last ? last_of(readable_lines(end.probed->stdout_tail), 3) : Lines{});
  if (finding.quote.empty()) finding.quote = last_of(lines, 3);
  return finding;
}

void note_lost_peer(const RankEnd& end, const Lines& origin, bool was_cut_down, Diagnosis& result) {
  result.timed_out =
      end.lost_peer == RankEnd::LostPeer::kSilent || any_line(origin, says_peer_is_silent);
  result.was_overrun = any_line(origin, says_peer_sent_too_much);
  if (result.timed_out || result.was_overrun || any_line(origin, says_peer_is_gone) ||
      has_lost_mpi_peer(end) || (end.lost_peer == RankEnd::LostPeer::kGone && !was_cut_down))
    result.kind = FailureKind::kLostPeer;
}

void note_incident(const RankEnd& end, Diagnosis& result) {
  if (!end.probed) return;
  const Incident& incident = result.incident = end.probed->incident;
  if (incident.is_not_finite) {
    result.kind = FailureKind::kNotFinite;
    result.how = incident.origin.empty() ? "has state that is not finite"
                                         : "made a value that is not finite";
    result.permanent = true;
  }
  if (!incident.origin.empty()) {
    result.message = printable(incident.origin);
    result.quote = {result.message};
  }
}

}  // namespace

Diagnosis diagnose(const RankEnd& end) {
  if (!end.start_error.empty()) {
    return {.kind = FailureKind::kCannotStart,
            .how = "could not start " + end.start_error,
            .permanent = true};
  }
  if (end.has_deserted_mpi) {
    return {.kind = FailureKind::kLeftEarly,
            .how = "exited with status 0 but without MPI_Finalize, for which the other ranks wait"};
  }
  Diagnosis result{.kind = end.signal != 0 ? FailureKind::kSignal : FailureKind::kExit,
                   .how = how_it_ended(end)};
  const int signal = deadly_signal(end);
  Lines lines = readable_lines(end.stderr_tail);
  const auto record = RecordedError::parse(end.error_file);
  std::optional<Finding> finding;
  if (!record && signal == SIGABRT) finding = find_uncaught_in_cpp(lines);
  if (finding) {
    add_crash(*finding, lines);
    result.collectives = read_nccl_timeout(end.stderr_tail);
  } else if (finding = record ? from_record(*record) : find_printed_exception(end, lines);
             finding) {
    result.kind = FailureKind::kException;
    if (contains(finding->message, kWorkerDied)) add_crash(*finding, lines);
    if (end.probed) result.collectives = end.probed->collectives;
  } else if (end.status() > 128) {
    // The probe would have reported an exception that was not handled.
    if (const auto handled = find_exception(lines); handled && end.probed)
      lines = last_of(lines, handled->lines_after);
    finding = find_crash(lines);
  }
  const bool was_cut_down = !finding && signal != 0 && signal != SIGABRT;
  const Finding found = finding ? *finding : find_last_words(end, lines);
  result.quote = found.quote;
  if (!was_cut_down) result.message = found.message;
  if (record && end.probed && !end.probed->exit_message.empty()) {
    const std::string last = find_last_words(end, lines).message;
    result.message += strf(" (then SystemExit: {})", last);
    result.quote = last_of(result.quote, kMostQuoted - 1);
    result.quote.push_back("SystemExit: " + last);
  }
  if (record) {
    result.permanent = record->permanent;
    result.recorded_at = record->time;
  }

  // What a rank last wrote says nothing about a signal that came from outside.
  const Lines origin = record || signal == 0 || signal == SIGABRT ? found.origin : Lines{};
  if (end.killed_for_memory || any_line(origin, says_memory_ran_out)) {
    result.kind = FailureKind::kOutOfMemory;
    result.how = "ran out of memory and " + result.how;
    return result;
  }
  note_lost_peer(end, origin, was_cut_down, result);
  note_incident(end, result);
  result.lost_peer_later =
      any_line(found.outcome, says_peer_is_silent) || any_line(found.outcome, says_peer_is_gone);
  return result;
}

}  // namespace dtrain::launch
