#include "launcher/observe/history.h"

#include <algorithm>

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

/// Returns whether the last job that started has not finished.
bool read_events(const RunDirectory& run, RunHistory& history) {
  bool has_open_job = false;
  for (const Json& event : read_json_lines(run.events())) {
    const std::string kind = text_in(event, "event");
    const double time = number_in(event, "time").value_or(0);
    if (kind.starts_with("job_")) has_open_job = kind == "job_started";
    if (kind == "job_started") {
      if (!history.attempts.empty() && history.attempts.back().outcome.empty())
        history.attempts.back().outcome = "died";
      history.ranks.clear();
      history.restarts = 0;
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
    RunHistory::Attempt& attempt = history.attempts.back();
    attempt.ended = std::max(attempt.ended, time);
    if (kind.starts_with("worker_"))
      note_rank(kind, event, history.ranks[integer_in(event, "rank")]);
    if (kind == "job_finished") attempt.outcome = text_in(event, "status");
    if (kind == "attempt_failed")
      std::tie(attempt.outcome, attempt.failure) = std::pair("failed", describe_failure(event));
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
    return;
  }
  history.restarts = integer_in(summary, "restarts");
  history.goodput = number_in(summary, "goodput");
  for (const Json& failure : summary.value("failures", Json::array())) {
    const auto attempt = std::ranges::find(history.attempts, integer_in(failure, "attempt"),
                                           &RunHistory::Attempt::number);
    if (attempt != history.attempts.end())
      attempt->seconds_lost = number_in(failure, "seconds_lost");
  }
  const Json cause = summary.value("root_cause", Json());
  if (!cause.is_object()) return;
  history.root_cause = describe_failure(cause);
  for (const Json& line : cause.value("quote", Json::array())) {
    if (line.is_string()) history.root_cause_quote.push_back(line);
  }
}

void read_curves(const RunDirectory& run, int fold, RunHistory& history) {
  for (const Json& line : read_json_lines(run.metrics())) {
    const auto step = static_cast<double>(integer_in(line, "step"));
    for (const auto& [name, value] : line.items()) {
      if (value.is_number())
        history.curves[text_in(line, "split") + "/" + name][fold].push_back(
            {step, value.get<double>()});
    }
    if (history.attempts.empty() || !history.attempts.back().outcome.empty()) continue;
    history.attempts.back().ended =
        std::max(history.attempts.back().ended, number_in(line, "time").value_or(0));
  }
}

}  // namespace

RunDirectory open_run(const fs::path& path) {
  RunDirectory run(path);
  if (std::error_code ignored; !run.holds_a_run() && !fs::exists(run.metrics(), ignored))
    throw InputError(strf("{} holds no run that you can read; name a directory such as runs/NAME",
                          in_quotes(path.native())));
  return run;
}

RunHistory read_history(const RunDirectory& run, Detail detail) {
  RunHistory history{.name = shown_path(run.root()),
                     .config = try_read_file(run.config()).value_or("")};
  const bool has_open_job = read_events(run, history);
  read_summary(run, has_open_job, history);
  if (detail == Detail::kEventsOnly) return history;
  read_curves(run, 0, history);
  for (int fold = 1; fs::exists(run.fold(fold).root()); ++fold)
    read_curves(run.fold(fold), fold, history);
  return history;
}

}  // namespace dtrain::launch
