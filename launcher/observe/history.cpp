#include "launcher/observe/history.h"

#include <algorithm>
#include <cmath>

#include <nlohmann/json.hpp>

#include "dtrain/error.h"
#include "dtrain/json.h"
#include "dtrain/text.h"

namespace dtrain::launch {
namespace {

std::optional<double> number_in(const Json& object, const char* key) {
  return object.contains(key) && object[key].is_number() ? std::optional(object[key].get<double>())
                                                         : std::nullopt;
}

std::int64_t integer_in(const Json& object, const char* key) {
  return object.contains(key) && object[key].is_number_integer() ? object[key].get<std::int64_t>()
                                                                 : 0;
}

std::string text_in(const Json& object, const char* key) {
  return object.contains(key) && object[key].is_string() ? object[key].get<std::string>() : "";
}

std::string describe_failure(const Json& failure) {
  std::string detail = text_in(failure, "detail");
  if (!number_in(failure, "rank")) return detail;
  return strf("rank {} on {} {}", integer_in(failure, "rank"), text_in(failure, "host"), detail);
}

void note_rank(const std::string& kind, const Json& event, RunHistory::Rank& rank) {
  if (kind == "worker_started")
    rank = {
        .host = text_in(event, "host"), .pid = integer_in(event, "pid"), .starts = rank.starts + 1};
  if (kind == "worker_exited") rank.exit_code = integer_in(event, "exit_code");
  rank.is_paused = kind == "worker_paused";
}

void note_finding(const Json& fields, const char* message, RunHistory& history) {
  CheckFinding finding{
      text_in(fields, "kind"), integer_in(fields, "step"), {}, text_in(fields, message)};
  for (const Json& rank : fields.contains("ranks") ? fields["ranks"] : Json::array()) {
    if (rank.is_number_integer()) finding.ranks.push_back(rank);
  }
  if (std::ranges::count(history.findings, finding.kind, &CheckFinding::kind) == 0)
    history.findings.push_back(std::move(finding));
}

/// An event of the attempt that runs.
void note_progress(const std::string& kind, const Json& event, RunHistory& history) {
  RunHistory::Attempt& attempt = history.attempts.back();
  attempt.ended = std::max(attempt.ended, number_in(event, "time").value_or(0));
  if (kind.starts_with("worker_")) note_rank(kind, event, history.ranks[integer_in(event, "rank")]);
  if (kind == "worker_started")
    attempt.logs[integer_in(event, "rank")] = {text_in(event, "host"), text_in(event, "logs")};
  if (kind == "job_finished") attempt.outcome = text_in(event, "status");
  if (kind == "attempt_failed")
    std::tie(attempt.outcome, attempt.failure) = std::pair("failed", describe_failure(event));
}

/// Returns whether the last job that started has not finished.
bool read_events(const RunDirectory& run, RunHistory& history) {
  bool has_open_job = false;
  for (const Json& event : read_json_lines(run.events())) {
    const std::string kind = text_in(event, "event");
    const double time = number_in(event, "time").value_or(0);
    if (!history.began) history.began = number_in(event, "time");
    if (kind.starts_with("job_")) has_open_job = kind == "job_started";
    if (kind == "job_started") {
      if (!history.attempts.empty() && history.attempts.back().outcome.empty())
        history.attempts.back().outcome = "died";
      history.ranks.clear();
      history.earlier_restarts += std::exchange(history.restarts, 0);
      history.warning.clear();
      history.lost_saves.clear();
    } else if (kind == "checkpoint_lost") {
      history.lost_saves.push_back({integer_in(event, "step"), text_in(event, "detail")});
    } else if (kind == "checkpoint_saved") {
      history.saved_step = integer_in(event, "step");
      std::erase_if(history.lost_saves,
                    [&](const LostSave& lost) { return lost.step == integer_in(event, "step"); });
    } else if (kind == "finding") {
      note_finding(event, "detail", history);
    } else if (kind == "world_mismatch") {
      history.warning = text_in(event, "detail");
    } else if (kind == "attempt_started") {
      if (!history.attempts.empty() && history.attempts.back().outcome.empty())
        history.attempts.back().outcome = "regrouped";
      if (!history.ranks.empty() && !history.attempts.empty() &&
          history.attempts.back().outcome == "failed")
        ++history.restarts;
      history.attempts.push_back(
          {integer_in(event, "attempt"), time, time, integer_in(event, "world_size")});
      std::erase_if(history.ranks, [&](const auto& rank) {
        return rank.first >= history.attempts.back().world_size;
      });
    }
    if (history.attempts.empty() || !history.attempts.back().outcome.empty()) continue;
    note_progress(kind, event, history);
  }
  return has_open_job;
}

void read_summary(const RunDirectory& run, bool has_open_job, RunHistory& history) {
  const Json summary =
      Json::parse(try_read_file(run.summary()).value_or(""), nullptr, /*allow_exceptions=*/false);
  history.state = text_in(summary, "status");
  // An earlier job's verdict stays until the job that resumes the run is known to fit it.
  if (history.state.empty() || (has_open_job && run.is_in_use())) {
    std::error_code ignored;
    // Under another launcher the worker leaves no verdict, only its weights.
    const bool has_result = history.attempts.empty() && fs::exists(run.model(), ignored);
    history.state = run.is_in_use() ? "running" : (has_result ? "succeeded" : "died");
    if (!is_run(run)) history.state = "ended";
    return;
  }
  history.restarts = integer_in(summary, "restarts");
  history.warning = text_in(summary, "warning");
  history.goodput = number_in(summary, "goodput");
  for (const Json& failure : summary.value("failures", Json::array())) {
    const auto attempt = std::ranges::find(history.attempts, integer_in(failure, "attempt"),
                                           &RunHistory::Attempt::number);
    if (attempt != history.attempts.end())
      attempt->seconds_lost = number_in(failure, "seconds_lost");
  }
  // On a full disk the events may lack some.
  if (summary.contains("lost_saves")) history.lost_saves.clear();
  for (const Json& lost : summary.value("lost_saves", Json::array()))
    history.lost_saves.push_back({integer_in(lost, "step"), text_in(lost, "detail")});
  for (const Json& finding : summary.value("findings", Json::array()))
    note_finding(finding, "message", history);
  const Json cause = summary.value("root_cause", Json());
  if (!cause.is_object()) return;
  history.root_cause = describe_failure(cause);
  history.failing_rank = integer_in(cause, "rank");
  if (number_in(cause, "step")) history.failing_step = integer_in(cause, "step");
  for (const Json& line : cause.value("quote", Json::array())) {
    if (line.is_string()) history.root_cause_quote.push_back(line);
  }
}

/// The run itself and then its folds or further trainings, each of which has its own metrics.
std::vector<fs::path> metrics_files(const RunDirectory& run) {
  std::vector<fs::path> files{run.metrics()};
  while (fs::exists(run.fold(std::ssize(files)).root()))
    files.push_back(run.fold(std::ssize(files)).metrics());
  for (const RunDirectory::Training& training : run.trainings()) {
    const fs::path file = RunDirectory(training.metrics).metrics();
    if (file != files[0].lexically_normal()) files.push_back(file);
  }
  return files;
}

bool is_figure(const std::string& name, const Json& value) {
  return (value.is_number() || value.is_null()) && name != "time" && name != "step" &&
         name != "split" && name != "logged_at" && name != "epoch";
}

void note_latest(const Json& line, RunHistory& history) {
  RunHistory::Latest& latest = history.latest[text_in(line, "split")];
  latest.step = integer_in(line, "step");
  for (const auto& [name, value] : line.items()) {
    if (is_figure(name, value)) latest.values[name] = value.is_null() ? NAN : value.get<double>();
  }
}

/// Only the end of the file is read. A line there also shows that the last attempt was still alive.
void read_last_step(const fs::path& file, RunHistory& history) {
  constexpr std::uintmax_t kEndBytes = 16 << 10;
  std::error_code is_missing;
  const std::uintmax_t size = fs::file_size(file, is_missing);
  bool is_found = false;
  const auto note = [&](const Json& line) {
    if (!number_in(line, "step")) return;
    is_found = true;
    history.last_step = integer_in(line, line.contains("logged_at") ? "logged_at" : "step");
    if (!text_in(line, "split").empty()) note_latest(line, history);
    if (history.attempts.empty() || !history.attempts.back().outcome.empty()) return;
    double& ended = history.attempts.back().ended;
    ended = std::max(ended, number_in(line, "time").value_or(0));
  };
  // A line with a confusion matrix may be longer than any guess.
  for (std::uintmax_t bytes = kEndBytes; !is_missing && !is_found; bytes *= 16) {
    for_each_json_line(file, note, size - std::min(size, bytes));
    if (bytes >= size) break;
  }
}

void read_settings(const RunDirectory& run, RunHistory& history) {
  // Only its owner can read a file with a command or variables, and others still get the rest.
  std::error_code ignored;
  const fs::path file = fs::exists(run.command(), ignored) ? run.command() : run.config();
  const std::optional<std::string> yaml = try_read_file(file);
  history.settings = parse_settings(yaml.value_or(""));
  history.settings.is_private = !yaml && fs::exists(file, ignored);
  history.mirror = read_mirror_state(run);
  const Json fork = parse_shallow(try_read_file(run.fork()).value_or(""));
  history.parent = text_in(fork, "parent");
  history.forked_at = integer_in(fork, "step");
  // The metrics come last, because their steps go on counting after a restart.
  read_last_step(run.throughput(), history);
  // That has the step that was under way at some moment, which may be the one after the last.
  if (history.saved_step && history.state != "running" &&
      *history.saved_step + 1 >= history.last_step.value_or(0))
    history.last_step = history.saved_step;
  for (const fs::path& metrics : metrics_files(run)) read_last_step(metrics, history);
}

void read_curves(const fs::path& metrics, int fold, RunHistory& history) {
  for_each_json_line(metrics, [&](const Json& line) {
    const std::string prefix = text_in(line, "split") + "/";
    const auto step = static_cast<double>(integer_in(line, "step"));
    for (const auto& [name, value] : line.items()) {
      if (value.is_number() && is_figure(name, value))
        history.curves[prefix + name][fold].add({step, value.get<double>()});
    }
  });
}

void read_throughput(const RunDirectory& run, RunHistory& history) {
  for_each_json_line(run.throughput(), [&](const Json& line) {
    const auto time = number_in(line, "time");
    const auto rate = number_in(line, "steps_per_second");
    if (!time || !rate) return;
    if (!history.began) history.began = time;
    const double origin = history.attempts.empty() ? *history.began : history.attempts[0].began;
    history.throughput[integer_in(line, "attempt")].add({std::max(*time - origin, 0.0), *rate});
  });
}

}  // namespace

bool is_run(const RunDirectory& run) { return run.holds_a_run() || is_present(run.metrics()); }

RunDirectory open_run(const fs::path& path) {
  refuse_url(path, "the run");
  if (std::error_code ignored;
      path.empty() || fs::is_regular_file(path, ignored) || !is_run(RunDirectory(path)))
    throw InputError(
        strf("{} holds no run that you can read; name a directory such as runs/NAME, which `dtrain "
             "list` shows",
             in_quotes(path.native())));
  return RunDirectory(path);
}

RunHistory read_history(const RunDirectory& run, Detail detail) {
  RunHistory history{.name = shown_path(run.root())};
  const bool has_open_job = read_events(run, history);
  read_summary(run, has_open_job, history);
  if (detail == Detail::kEventsOnly) return history;
  read_settings(run, history);
  if (detail == Detail::kWithSettings) return history;
  int fold = 0;
  const bool has_trainings = !run.trainings().empty();
  for (const fs::path& metrics : metrics_files(run)) {
    if (fold > 0 && has_trainings) history.training_names[fold] = metrics.parent_path().filename();
    read_curves(metrics, fold++, history);
  }
  read_throughput(run, history);
  return history;
}

}  // namespace dtrain::launch
