#include "launcher/observe/log_printer.h"

#include <poll.h>
#include <unistd.h>

#include <algorithm>
#include <list>

#include "dtrain/error.h"
#include "dtrain/terminal.h"
#include "dtrain/text.h"
#include "launcher/observe/log_index.h"
#include "launcher/observe/log_reader.h"
#include "launcher/output/line_merger.h"
#include "launcher/supervisor/verdict.h"

namespace dtrain::launch {
namespace {

// On a shared file system, another host's folder appears only when its rank first prints.
constexpr int kTicksToAwaitFolders = 100;

[[noreturn]] void refuse_absent(const std::string& owner, std::string_view noun,
                                std::int64_t wanted, std::int64_t first, std::int64_t last) {
  throw InputError(strf(
      "{} has no {} {}; it has {}", owner, noun, wanted,
      first == last ? strf("only {} {}", noun, first) : strf("{}s {} to {}", noun, first, last)));
}

class LogPrinter {
 public:
  LogPrinter(const RunDirectory& run, const LogChoice& choice, const Warn& warn)
      : run_(run), choice_(choice), warn_(warn), last_lines_(choice.last_lines) {}

  bool print();

 private:
  struct Log {
    std::int64_t rank;
    LogReader reader;
    LineMerger::Source source;
  };

  bool is_chosen(std::int64_t rank) const {
    return choice_.ranks.empty() || choice_.ranks.contains(rank);
  }

  void look();
  std::int64_t first_attempt() const;
  void check_ranks(std::int64_t attempt) const;
  void follow(std::int64_t attempt);
  void print_rest(std::int64_t attempt);
  void open_logs(const AttemptLogs& attempt, std::int64_t rank);
  bool copy_some(Log& log);
  void tell_of_other_hosts(const AttemptLogs& attempt);
  void pause();
  void flush();

  const RunDirectory& run_;
  const LogChoice& choice_;
  const Warn& warn_;
  std::optional<std::uint64_t> last_lines_;  // only for the logs that were there at first
  const bool is_terminal_ = can_redraw(STDOUT_FILENO);
  bool is_running_ = false;
  std::optional<std::uintmax_t> events_bytes_;
  RunHistory history_;
  std::map<std::int64_t, AttemptLogs> attempts_;
  LineMerger merger_;
  std::list<Log> logs_;
  std::set<std::int64_t> opened_ranks_;
  std::set<std::int64_t> ranks_told_of_;
  bool has_all_ = true;
};

bool LogPrinter::print() {
  look();
  const std::string log_dir = read_history(run_, Detail::kWithSettings).settings.log_dir;
  if (log_dir == "/dev/null") {
    warn_("the job was launched with --log-dir /dev/null, so it keeps no logs");
    return false;
  }
  for (; choice_.follows && is_running_ && attempts_.empty(); look()) pause();
  if (attempts_.empty()) {
    warn_(strf("no rank of {} has started", history_.name));
    return true;
  }
  std::int64_t attempt = first_attempt();
  check_ranks(attempt);
  const auto recorded = std::ranges::find(history_.attempts, attempt, &RunHistory::Attempt::number);
  if (!log_dir.empty() && recorded != history_.attempts.end() && !recorded->logs.empty() &&
      recorded->logs.begin()->second.folder.empty()) {
    warn_("an earlier dtrain did not record where the logs are; look under " + in_quotes(log_dir));
    return false;
  }
  while (true) {
    if (choice_.follows) follow(attempt);
    print_rest(attempt);
    const auto next = attempts_.upper_bound(attempt);
    if (!choice_.follows || next == attempts_.end()) break;
    attempt = next->first;
    last_lines_.reset();
    warn_(strf("attempt {} begins, with {}", attempt, count_of(next->second.world_size, "rank")));
  }
  if (std::error_code ignored; !fs::exists(run_.root(), ignored))
    warn_("the job has ended and its folder is gone, with any log that began in its last moment");
  return has_all_;
}

// The lock is looked at first, so whatever is read after the job has ended is complete.
void LogPrinter::look() {
  is_running_ = run_.is_in_use();
  std::error_code is_gone;
  const std::uintmax_t bytes = fs::file_size(run_.events(), is_gone);
  if (is_gone && events_bytes_) return;
  if (std::exchange(events_bytes_, bytes) != bytes) history_ = read_history(run_);
  for (auto& [number, attempt] : index_logs(run_, history_)) attempts_[number] = std::move(attempt);
}

std::int64_t LogPrinter::first_attempt() const {
  const std::int64_t latest = attempts_.rbegin()->first;
  const std::int64_t attempt = choice_.attempt.value_or(latest);
  if (!attempts_.contains(attempt))
    refuse_absent(history_.name, "attempt", attempt, attempts_.begin()->first, latest);
  return attempt;
}

void LogPrinter::check_ranks(std::int64_t attempt) const {
  const AttemptLogs& logs = attempts_.at(attempt);
  // A node that is not the coordinator knows only its own ranks.
  const std::int64_t first = history_.attempts.empty() ? logs.ranks.begin()->first : 0;
  for (const std::int64_t rank : choice_.ranks) {
    if (rank < first || rank >= logs.world_size)
      refuse_absent(strf("attempt {} of {}", attempt, history_.name), "rank", rank, first,
                    logs.world_size - 1);
  }
}

void LogPrinter::follow(std::int64_t attempt) {
  for (int ticks = 0; is_running_ && attempt == attempts_.rbegin()->first; look()) {
    const AttemptLogs& logs = attempts_.at(attempt);
    for (const auto& [rank, place] : logs.ranks) open_logs(logs, rank);
    last_lines_.reset();
    bool has_more = false;
    for (Log& log : logs_) has_more = copy_some(log) || has_more;
    if (has_more) continue;
    for (const Log& log : logs_) {
      is_terminal_ ? merger_.reveal(log.source) : merger_.reveal_overwritten(log.source);
    }
    merger_.tick();
    flush();
    pause();
    if (++ticks == kTicksToAwaitFolders) tell_of_other_hosts(logs);
  }
}

void LogPrinter::print_rest(std::int64_t attempt) {
  const AttemptLogs& logs = attempts_.at(attempt);
  for (const auto& [rank, place] : logs.ranks) {
    open_logs(logs, rank);
    for (; !logs_.empty(); logs_.pop_front()) {
      while (copy_some(logs_.front())) {
      }
      merger_.close(logs_.front().source);
    }
  }
  flush();
  tell_of_other_hosts(logs);
  opened_ranks_.clear();
  ranks_told_of_.clear();
}

void LogPrinter::open_logs(const AttemptLogs& attempt, std::int64_t rank) {
  if (!is_chosen(rank) || !opened_ranks_.insert(rank).second) return;
  if (is_terminal_) merger_.set_terminal(terminal_size(STDOUT_FILENO));
  const bool is_alone = choice_.ranks.empty() ? attempt.world_size == 1 : choice_.ranks.size() == 1;
  const std::string label = is_alone ? "" : strf("[rank {}] ", rank);
  for (const Stream stream : choice_.streams) {
    LogReader reader(attempt.ranks.at(rank).folder / strf("{}.log", name_of(stream)));
    if (last_lines_) reader.skip_to_last_lines(*last_lines_);
    logs_.push_back({rank, std::move(reader),
                     is_terminal_ ? merger_.open_confined(label) : merger_.open(label)});
  }
}

bool LogPrinter::copy_some(Log& log) {
  const std::string bytes = log.reader.read();
  if (log.reader.take_gap())
    warn_(strf("rank {} writes faster than its log is read; a part may be missing", log.rank));
  merger_.append(log.source, bytes);
  flush();
  return !bytes.empty();
}

void LogPrinter::tell_of_other_hosts(const AttemptLogs& attempt) {
  std::map<std::pair<std::string, fs::path>, std::vector<int>> ranks_by_place;
  for (const auto& [rank, logs] : attempt.ranks) {
    if (is_chosen(rank) && are_elsewhere(logs) && ranks_told_of_.insert(rank).second)
      ranks_by_place[{logs.host, logs.folder.parent_path()}].push_back(static_cast<int>(rank));
  }
  // A temporary folder is removed with its job, and then nothing can be told from its absence.
  if (std::error_code ignored; !fs::exists(run_.root(), ignored)) return;
  for (const auto& [place, ranks] : ranks_by_place) {
    has_all_ = false;
    warn_(strf("this machine has no logs of {}; any that there are lie on host {}, under {}",
               describe_ranks(ranks), in_quotes(place.first), printable(place.second.native())));
  }
}

// A reader that leaves while the logs are quiet must end the wait too.
void LogPrinter::pause() {
  pollfd output{.fd = STDOUT_FILENO};
  if (::poll(&output, 1, static_cast<int>(LineMerger::kTick.count())) > 0)
    throw std::system_error(std::make_error_code(std::errc::broken_pipe));
}

void LogPrinter::flush() {
  if (const auto error = write_all(STDOUT_FILENO, merger_.take()))
    throw std::system_error(error, "cannot write to stdout");
}

}  // namespace

bool print_logs(const RunDirectory& run, const LogChoice& choice, const Warn& warn) {
  return LogPrinter(run, choice, warn).print();
}

}  // namespace dtrain::launch
