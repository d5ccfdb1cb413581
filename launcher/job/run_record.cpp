#include "launcher/job/run_record.h"

#include <unistd.h>

#include <algorithm>
#include <cmath>
#include <ctime>

#include "dtrain/config/launch_syntax.h"
#include "dtrain/config/load.h"
#include "dtrain/error.h"
#include "dtrain/random_id.h"
#include "dtrain/text.h"
#include "launcher/observe/secrets.h"
#include "runtime/ipc/fields.h"
#include "runtime/rank/error_file.h"

namespace dtrain::launch {
namespace {

/// Whether some output goes only to the logs, so that they must be kept.
bool relies_on_logs(const LaunchOptions& options) {
  return !config::parse_stream_choice(options.redirects).is_empty() ||
         !options.duplicate_stdout_filters.empty() || !options.duplicate_stderr_filters.empty();
}

JobPaths paths_in(const RunDirectory& directory, const Job& job) {
  const LaunchOptions& options = job.options();
  JobPaths paths{.run_dir = directory.root(),
                 .config = directory.config(),
                 .logs = directory.logs(),
                 .logs_by_local_rank = !options.log_dir.empty() && options.log_dir != "/dev/null",
                 .is_run = !needs_temporary_folder(job),
                 .is_temporary = needs_temporary_folder(job) &&
                                 !(options.log_dir.empty() && relies_on_logs(options))};
  if (paths.logs_by_local_rank) {
    paths.logs =
        options.log_dir / strf("{}_{}", replace_all(job.run_id, "/", "_"), random_id().substr(8));
  }
  return paths;
}

Json to_json(const Failure& failure) {
  return {{"rank", json_of(failure.rank)},
          {"host", failure.host},
          {"kind", name_of(failure.kind)},
          {"detail", failure.detail()},
          {"step", json_of(failure.step)},
          {"samples", failure.samples},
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
                        {"rank", json_of(rank)},
                        {"kind", name_of(kind)},
                        {"seconds_lost", rounded(seconds)}});
  }
  const auto& useful = accounts.useful_seconds;
  Json fields{{"wall_seconds", rounded(accounts.wall_seconds)},
              {"useful_seconds", rounded(useful)},
              {"goodput", useful ? rounded(*useful / accounts.wall_seconds) : Json()},
              {"failures", failures}};
  if (accounts.saving_seconds) fields["saving_seconds"] = rounded(accounts.saving_seconds);
  return fields;
}

std::string resume_command(const Job& job, const fs::path& root) {
  if (job.request.config_yaml.empty() && job.request.command_yaml.value_or("").empty()) return "";
  if (needs_temporary_folder(job)) return "";
  const bool is_alone = job.rendezvous().nodes.max == 1 || !job.rendezvous().hosts.empty();
  // With a working directory of its own, the job may no longer be where the user is.
  const std::string path =
      job.options().working_dir.empty() ? shown_path(root) : printable(root.native());
  return strf("{} --resume {}", is_alone ? "dtrain launch" : "repeat the launch with",
              shell_quote(path));
}

}  // namespace

JobPaths preview_paths(const Job& job) {
  fs::path root = job.options().run_dir;
  if (root.empty())
    root = needs_temporary_folder(job) ? temporary_pattern(job)
                                       : RunDirectory::default_path(job.request.run_name());
  return paths_in(RunDirectory(root), job);
}

JobPaths guest_paths(const Job& job, const RunReference& run) {
  check_hosts_directory(run, job.request);
  mark_hosts_directory(run);
  JobPaths paths = paths_in(RunDirectory(run.directory), job);
  paths.is_temporary = false;
  paths.is_run = true;
  return paths;
}

void remove_logs(const JobPaths& paths, int attempt) {
  std::error_code ignored;
  fs::remove_all(paths.attempt_logs(attempt), ignored);
  ::rmdir(paths.logs.c_str());  // which fails unless it is empty
}

RunRecord::RunRecord(const Job& job, std::function<void(const std::string&)> warn)
    : RunRecord(job, claim_run(job), std::move(warn)) {
  append(Record{"job_started", earlier().next_attempt});
}

RunRecord::RunRecord(const Job& job, RunClaim claim, std::function<void(const std::string&)> warn)
    : job_(job),
      claim_(std::move(claim)),
      paths_(paths_in(claim_.directory, job)),
      config_yaml_(job.request.config_yaml),
      command_yaml_(job.request.command_yaml),
      resume_command_(resume_command(job, paths_.run_dir)),
      has_state_(job.request.trains_from_config()),
      warn_(std::move(warn)),
      own_error_file_(value_of(job.machine.environment, kErrorFileVariable)) {
  try {
    begin(job);
  } catch (const std::runtime_error& error) {
    withdraw();
    remove_if_temporary();
    throw InputError(error.what());
  }
  for (const std::string& note : claim_.notes) warn_(note);
  if (needs_temporary_folder(job) && !paths_.is_temporary)
    warn_("the logs are in " + printable(paths_.logs.native()));
  if (command_yaml_ == "" && !needs_temporary_folder(job))
    warn_("the command has bytes that are not text, so it is not recorded for --resume");
}

void RunRecord::begin(const Job& job) {
  const RunDirectory& run = claim_.directory;
  std::error_code error;
  if (paths_.logs_by_local_rank) fs::create_directories(paths_.logs, error);
  if (error) {
    throw InputError(
        strf("--log-dir: cannot create {}: {}", in_quotes(paths_.logs.native()), error.message()));
  }
  events_.emplace(run.events());
  is_accepted_ = !earlier().exist;
  if (is_accepted_) write_target();

  const bool has_other_nodes = job.rendezvous().nodes.max > 1 || !job.rendezvous().hosts.empty();
  const bool is_tracked = !job.options().track.empty();
  if (needs_temporary_folder(job) || (!has_other_nodes && !is_tracked)) return;
  if (!earlier().exist || (is_tracked && !is_present(run.id()))) {
    run.make_id();
    has_made_id_ = true;
  }
  reference_ = {.directory = run.root(),
                .id = run.read_id(),
                .is_resumed = earlier().exist,
                .may_adopt = job.options().resume && !earlier().exist};
}

void RunRecord::write_target() const {
  const RunDirectory& run = claim_.directory;
  const auto durability = earlier().exist ? Durability::kPowerLoss : Durability::kProcessCrash;
  if (!config_yaml_.empty()) write_config(run.config(), config_yaml_, durability);
  if (!command_yaml_.value_or("").empty()) {
    write_config(run.command(), *command_yaml_, durability);
  } else if (earlier().exist && (command_yaml_ || !config_yaml_.empty())) {
    fs::remove(run.command());
  }
}

void RunRecord::accept() {
  if (std::exchange(is_accepted_, true)) return;
  try {
    fs::remove(claim_.directory.summary());  // the last job's verdict is not this one's
    write_target();
  } catch (const std::system_error& error) {
    warn_(
        strf("{}; the job goes on, but a later --resume will not know its settings", error.what()));
  }
}

void RunRecord::withdraw() {
  const RunDirectory& run = claim_.directory;
  std::error_code ignored;
  events_.reset();
  if (earlier().events_bytes) {
    fs::resize_file(run.events(), *earlier().events_bytes, ignored);
    fs::last_write_time(run.events(), earlier().events_time, ignored);
  } else {
    fs::remove(run.events(), ignored);
  }
  if (has_made_id_) fs::remove(run.id(), ignored);
  remove_logs(paths_, earlier().next_attempt);
  if (!is_accepted_) return;
  for (const fs::path& file : {run.config(), run.command(), run.summary()}) {
    const auto before = earlier().replaceable_files.find(file);
    if (before == earlier().replaceable_files.end()) {
      fs::remove(file, ignored);
    } else if (try_read_file(file) != before->second) {
      write(file, before->second);
    }
  }
}

Json RunRecord::to_json(const Record& record) const {
  Json line{{"event", record.event}, {"attempt", record.attempt}};
  for (const auto& field : record.fields) {
    std::visit([&](const auto& value) { line[field.first] = value; }, field.second);
  }
  return with_quotes_masked(line);
}

protocol::Journal RunRecord::append(const Record& record) {
  has_state_ = has_state_ || record.event == "checkpoint_saved";
  try {
    if (events_) return {.events = events_->append(to_json(record))};
  } catch (const std::system_error& error) {
    if (!std::exchange(events_have_failed_, true))
      warn_(strf("{}; the job goes on, but events are lost", error.what()));
  }
  return {};
}

protocol::Journal RunRecord::append(const ThroughputMeter::Line& line) {
  if (!is_accepted_) return {};
  try {
    if (!throughput_) throughput_.emplace(claim_.directory.throughput());
    return {.throughput =
                throughput_->append({{"attempt", line.attempt},
                                     {"step", line.step},
                                     {"steps_per_second", rounded(line.steps_per_second)}})};
  } catch (const std::system_error& error) {
    if (!std::exchange(throughput_has_failed_, true))
      warn_(strf("{}; the job goes on, but its report will lack its throughput", error.what()));
  }
  return {};
}

protocol::Journal RunRecord::read_journal() const {
  // Both must fit in one message, so of a very long file only the end is passed on.
  const auto read = [](const fs::path& file) {
    constexpr std::size_t kMostBytes = 16 << 20;
    const std::string text = try_read_file(file).value_or("");
    return text.substr(text.size() <= kMostBytes ? 0
                                                 : text.find('\n', text.size() - kMostBytes) + 1);
  };
  return {read(claim_.directory.events()), read(claim_.directory.throughput())};
}

void RunRecord::begin_own_lines() {
  for (const fs::path& file : {claim_.directory.events(), claim_.directory.throughput()}) {
    std::error_code is_missing;
    const std::size_t bytes = fs::file_size(file, is_missing);
    inherited_bytes_[file] = is_missing ? 0 : bytes;
  }
}

void RunRecord::belong_to(const std::string& id) {
  accept();
  if (!reference_.directory.empty() && !id.empty() && std::exchange(reference_.id, id) != id)
    write(claim_.directory.id(), id + '\n');
}

bool RunRecord::adopt(const RunReference& run, const protocol::Journal& journal) {
  belong_to(run.id);
  if (!run.id.empty()) reference_ = {reference_.directory, reference_.id, run.is_resumed};
  try {
    const bool has_more_events = adopt_lines(claim_.directory.events(), journal.events);
    return adopt_lines(claim_.directory.throughput(), journal.throughput) || has_more_events;
  } catch (const std::system_error& error) {
    warn_(strf("{}; the job goes on, but its earlier events are lost", error.what()));
    return false;
  }
}

// The file is changed in place, since it is open and bears the claim on the directory.
bool RunRecord::adopt_lines(const fs::path& file, const std::string& lines) {
  std::size_t& inherited = inherited_bytes_[file];
  if (lines.size() <= inherited) return false;
  std::string text = read_if_present(file).value_or("");
  text.replace(0, std::exchange(inherited, lines.size()), lines);
  overwrite_file(file, text);
  return true;
}

void RunRecord::write_summary(const Verdict& verdict) {
  Json summary{{"format_version", RunDirectory::kFormatVersion},
               {"status", name_of(verdict.status)},
               {"exit_code", verdict.exit_code},
               {"restarts", verdict.restarts},
               {"world_size", verdict.world_size},
               {"root_cause",
                verdict.failure ? with_quotes_masked(launch::to_json(*verdict.failure)) : Json()}};
  if (!verdict.left_out.empty()) summary["left_out"] = verdict.left_out;
  if (!verdict.warning.empty()) summary["warning"] = verdict.warning;
  summary.update(launch::to_json(verdict.accounts));
  for (Json& finding : summary["findings"] = json_of(verdict.findings))
    finding["message"] = masked(finding["message"]);
  for (Json& lost : summary["lost_saves"] = json_of(verdict.lost_saves))
    lost = with_quotes_masked(lost);
  if (!verdict.leftovers.empty()) summary["ended_processes"] = json_of(verdict.leftovers);
  if (!verdict.is_refused) write(claim_.directory.summary(), to_text(summary, 2) + '\n');
  // As torchrun does, for a scheduler that reads the launcher's own error file.
  if (const auto& failure = verdict.failure; failure && !own_error_file_.empty()) {
    const RecordedError made_up{
        .message = failure->rank ? failure->subject() + " " + failure->detail() : failure->detail(),
        .stack = join(failure->quote, "\n"),
        .time = static_cast<double>(std::time(nullptr))};
    RecordedError error = RecordedError::parse(failure->error_file).value_or(made_up);
    error.message = masked(error.message);
    error.stack = masked(error.stack);
    write(own_error_file_, error.to_json(failure->exit_code));
  }
}

std::string RunRecord::masked(const std::string& message) const {
  std::vector<std::string> secrets;
  add_secrets(job_.machine.environment, Variables::kInherited, secrets);
  add_secrets(job_.options().env, Variables::kGiven, secrets);
  mask_secrets(job_.request.target, secrets);
  return masked_message(message, secrets);
}

Json RunRecord::with_quotes_masked(Json value) const {
  const auto mask = [this](Json& text) {
    if (text.is_string()) text = masked(text);
  };
  // These are the fields that quote a rank.
  for (const char* const name : {"detail", "quote", "context"}) {
    if (value.contains(name)) std::ranges::for_each(value[name], mask);
  }
  return value;
}

void RunRecord::write(const fs::path& file, const std::string& content) const {
  try {
    const bool is_config = file == claim_.directory.config() || file == claim_.directory.command();
    is_config ? write_config(file, content, Durability::kProcessCrash)
              : replace_file(file, content, Durability::kProcessCrash);
  } catch (const std::system_error& error) {
    warn_(error.what());
  }
}

std::string RunRecord::how_to_resume() const {
  return resume_command_.empty() || !has_state_ ? "" : "to go on: " + resume_command_;
}

void RunRecord::remove_if_temporary() const {
  std::error_code ignored;
  if (paths_.is_temporary) fs::remove_all(paths_.run_dir, ignored);
}

}  // namespace dtrain::launch
