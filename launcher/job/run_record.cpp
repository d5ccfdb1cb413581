#include "launcher/job/run_record.h"

#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <cstring>
#include <ctime>

#include <nlohmann/json.hpp>

#include "dtrain/config/launch_syntax.h"
#include "dtrain/config/resume.h"
#include "dtrain/error.h"
#include "dtrain/text.h"
#include "launcher/plan/resolve.h"
#include "runtime/error_file.h"

namespace dtrain::launch {
namespace {

bool needs_temporary_folder(const Job& job) {
  return job.options().run_dir.empty() && job.request.config_yaml.empty();
}

/// Whether some output goes only to the logs, so that they must be kept.
bool relies_on_logs(const LaunchOptions& options) {
  return !config::parse_stream_choice(options.redirects).is_empty() ||
         !options.duplicate_stdout_filters.empty() || !options.duplicate_stderr_filters.empty();
}

fs::path temporary_pattern(const Job& job) {
  const std::string base = value_of(job.machine.environment, "TMPDIR");
  std::error_code ignored;
  return fs::path(fs::is_directory(base, ignored) ? base : "/tmp") / "dtrain-XXXXXX";
}

RunDirectory claim_directory(const Job& job) {
  if (job.options().resume) return RunDirectory::reclaim(job.options().run_dir);
  if (!job.options().run_dir.empty()) return RunDirectory::claim(job.options().run_dir);
  if (!needs_temporary_folder(job)) return RunDirectory::claim_default(job.request.name);
  std::string root = temporary_pattern(job);
  if (::mkdtemp(root.data()) == nullptr) {
    throw InputError(strf("cannot create {}: {}; set TMPDIR or give --run-dir", in_quotes(root),
                          std::strerror(errno)));
  }
  return RunDirectory(root);
}

JobPaths paths_in(const RunDirectory& directory, const Job& job) {
  const LaunchOptions& options = job.options();
  JobPaths paths{.run_dir = directory.root(),
                 .config = directory.config(),
                 .logs = directory.logs(),
                 .logs_by_local_rank = !options.log_dir.empty() && options.log_dir != "/dev/null",
                 .is_temporary = needs_temporary_folder(job) &&
                                 !(options.log_dir.empty() && relies_on_logs(options))};
  if (paths.logs_by_local_rank) {
    paths.logs =
        options.log_dir / strf("{}_{}", replace_all(job.run_id, "/", "_"), random_id().substr(8));
  }
  return paths;
}

Json to_json(const Failure& failure) {
  return {{"rank", failure.rank ? Json(*failure.rank) : Json()},
          {"host", failure.host},
          {"kind", name_of(failure.kind)},
          {"detail", failure.detail()},
          {"pid", failure.pid},
          {"quote", failure.quote},
          {"context", failure.context},
          {"logs", failure.log_dir},
          {"also_failed", failure.also_failed},
          {"lost_peer", failure.lost_peer},
          {"stopped", failure.stopped}};
}

Json rounded(std::optional<double> value) {
  return value ? Json(std::round(*value * 1e4) / 1e4) : Json();
}

Json to_json(const Accounts& accounts) {
  Json failures = Json::array();
  for (const auto& [attempt, rank, kind, seconds] : accounts.losses) {
    failures.push_back({{"attempt", attempt},
                        {"rank", rank ? Json(*rank) : Json()},
                        {"kind", name_of(kind)},
                        {"seconds_lost", rounded(seconds)}});
  }
  const auto& useful = accounts.useful_seconds;
  return {{"wall_seconds", rounded(accounts.wall_seconds)},
          {"useful_seconds", rounded(useful)},
          {"goodput", useful ? rounded(*useful / accounts.wall_seconds) : Json()},
          {"failures", failures}};
}

// Before anything in the directory is changed.
std::vector<std::string> check_config_fits(const RunDirectory& directory, const Job& job) {
  const std::optional<std::string> saved = try_read_file(directory.config());
  if (!saved || job.request.config_yaml.empty()) return {};
  return config::check_resumable(*saved, job.request.config_yaml, shown_path(directory.root()));
}

}  // namespace

int next_attempt(const LaunchOptions& options) {
  int next = 0;
  if (!options.resume) return next;
  for (const Json& event : read_json_lines(RunDirectory(options.run_dir).events())) {
    if (event.contains("attempt") && event["attempt"].is_number_integer() &&
        event.value("event", Json()) != "job_started")
      next = std::max(next, event["attempt"].get<int>() + 1);
  }
  return next;
}

JobPaths preview_paths(const Job& job) {
  fs::path root = job.options().run_dir;
  if (root.empty())
    root = needs_temporary_folder(job) ? temporary_pattern(job)
                                       : RunDirectory::default_path(job.request.name);
  return paths_in(RunDirectory(root), job);
}

JobPaths guest_paths(const Job& job, const fs::path& run_dir) {
  std::error_code error;
  fs::create_directories(run_dir, error);
  if (error)
    throw InputError(strf("cannot create the run directory {}: {}", in_quotes(run_dir.native()),
                          error.message()));
  JobPaths paths = paths_in(RunDirectory(run_dir), job);
  paths.is_temporary = false;
  return paths;
}

RunRecord::RunRecord(const Job& job, std::function<void(const std::string&)> warn)
    : is_in_temporary_folder_(needs_temporary_folder(job)),
      directory_(claim_directory(job)),
      paths_(paths_in(directory_, job)),
      warn_(std::move(warn)),
      events_(directory_.events()),
      own_error_file_(value_of(job.machine.environment, kErrorFileVariable)) {
  std::error_code error;
  if (job.options().resume) {
    if (job.request.target.empty()) directory_.check_resuming_loses_nothing();
    for (const std::string& change : check_config_fits(directory_, job)) warn_(change);
    fs::remove(directory_.summary(), error);  // the last job's verdict is not this one's
  }
  if (job.request.target.empty()) {
    const bool is_alone = job.rendezvous().nodes.max == 1 || !job.rendezvous().hosts.empty();
    resume_command_ = strf("{} --resume {}", is_alone ? "dtrain launch" : "repeat the launch with",
                           shell_quote(shown_path(directory_.root())));
  }
  if (paths_.logs_by_local_rank) fs::create_directories(paths_.logs, error);
  if (error) {
    remove_if_temporary();
    throw InputError(
        strf("--log-dir: cannot create {}: {}", in_quotes(paths_.logs.native()), error.message()));
  }
  if (needs_temporary_folder(job) && !paths_.is_temporary)
    warn_("the logs are in " + printable(paths_.logs.native()));
  if (!job.request.config_yaml.empty()) {
    replace_file(directory_.config(), job.request.config_yaml, Durability::kProcessCrash);
  }
  append({"job_started", next_attempt(job.options())});
}

void RunRecord::append(const Record& record) {
  Json line{{"event", record.event}, {"attempt", record.attempt}};
  for (const auto& field : record.fields) {
    std::visit([&](const auto& value) { line[field.first] = value; }, field.second);
  }
  try {
    events_.append(line);
  } catch (const std::system_error& error) {
    if (!std::exchange(events_have_failed_, true))
      warn_(strf("{}; the job goes on, but events are lost", error.what()));
  }
}

void RunRecord::write_summary(const Verdict& verdict) {
  Json summary{{"format_version", RunDirectory::kFormatVersion},
               {"status", name_of(verdict.status)},
               {"exit_code", verdict.exit_code},
               {"restarts", verdict.restarts},
               {"world_size", verdict.world_size},
               {"root_cause", verdict.failure ? to_json(*verdict.failure) : Json()}};
  summary.update(to_json(verdict.accounts));
  write(directory_.summary(), to_text(summary, 2) + '\n');
  // As torchrun does, for a scheduler that reads the launcher's own error file.
  if (const auto& failure = verdict.failure; failure && !own_error_file_.empty()) {
    const RecordedError made_up{
        .message = failure->rank ? failure->subject() + " " + failure->detail() : failure->detail(),
        .stack = join(failure->quote, "\n"),
        .time = static_cast<double>(std::time(nullptr))};
    write(own_error_file_,
          RecordedError::parse(failure->error_file).value_or(made_up).to_json(failure->exit_code));
  }
}

void RunRecord::write(const fs::path& file, std::string_view content) const {
  try {
    replace_file(file, content, Durability::kProcessCrash);
  } catch (const std::system_error& error) {
    warn_(error.what());
  }
}

std::string RunRecord::how_to_resume() const {
  return resume_command_.empty() ? "" : "to go on: " + resume_command_;
}

void RunRecord::remove_if_temporary() const {
  std::error_code ignored;
  if (paths_.is_temporary) fs::remove_all(directory_.root(), ignored);
}

}  // namespace dtrain::launch
