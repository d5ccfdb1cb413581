#include "launcher/job/run_claim.h"

#include <fcntl.h>

#include <cstdlib>
#include <cstring>

#include <nlohmann/json.hpp>

#include "dtrain/config/resume.h"
#include "dtrain/error.h"
#include "dtrain/heartbeat.h"
#include "dtrain/json.h"
#include "dtrain/text.h"
#include "launcher/job/fork.h"
#include "launcher/observe/control.h"
#include "runtime/ipc/connection.h"

namespace dtrain::launch {
namespace {

void note_event(const Json& event, EarlierJobs& earlier) {
  const auto field = [&](const char* name) { return event.value(name, Json()); };
  if (field("attempt").is_number_integer() && field("event") != "job_started")
    earlier.next_attempt = std::max(earlier.next_attempt, field("attempt").get<int>() + 1);
  if (field("event") == "checkpoint_saved" && field("folder").is_string() &&
      field("step").is_number_integer() && field("host").is_string())
    earlier.checkpoints[field("folder")] = {field("step"), field("host")};
}

EarlierJobs read_earlier_jobs(const RunDirectory& run) {
  EarlierJobs earlier;
  if (is_present(run.events())) {
    earlier.events_bytes = fs::file_size(run.events());
    earlier.events_time = fs::last_write_time(run.events());
  }
  for (const Json& event : read_json_lines(run.events())) note_event(event, earlier);
  for (const fs::path& file : {run.config(), run.command(), run.summary()}) {
    if (auto content = read_if_present(file)) earlier.replaceable_files[file] = std::move(*content);
  }
  earlier.exist = earlier.events_bytes > 0 || !earlier.replaceable_files.empty();
  return earlier;
}

RunClaim claim_to_resume(const Job& job) {
  const RunDirectory run(job.options().run_dir);
  // Some network file systems keep the lock of a machine that has crashed.
  if (run.is_in_use() && !connect_to_abstract_socket(control::address_of(run.root())) &&
      !has_heartbeat(run.root()))
    run.break_claim();
  run.check_can_be_reclaimed();
  std::vector<std::string> notes;
  if (job.request.target.empty()) {
    if (auto note = run.check_resuming_loses_nothing(job.request.saves_checkpoints))
      notes.push_back(std::move(*note));
  }
  EarlierJobs earlier = read_earlier_jobs(run);
  const auto saved = earlier.replaceable_files.find(run.config());
  if (saved != earlier.replaceable_files.end() && !job.request.config_yaml.empty()) {
    std::ranges::move(
        config::check_resumable(saved->second, job.request.config_yaml, shown_path(run.root())),
        std::back_inserter(notes));
  }
  return {RunDirectory::reclaim(run.root()), std::move(earlier), std::move(notes)};
}

}  // namespace

bool needs_temporary_folder(const Job& job) {
  return job.options().run_dir.empty() && job.request.config_yaml.empty() &&
         job.options().track.empty() && !job.options().needs_own_run();
}

fs::path temporary_pattern(const Job& job) {
  const std::string base = value_of(job.machine.environment, "TMPDIR");
  std::error_code ignored;
  return fs::path(fs::is_directory(base, ignored) ? base : "/tmp") / RunDirectory::kTemporaryName;
}

namespace {

RunClaim claim_directory(const Job& job) {
  const fs::path& asked = job.options().run_dir;
  try {
    if (job.options().resume && !asked.empty()) return claim_to_resume(job);
  } catch (const std::system_error& error) {
    throw InputError(strf("cannot resume {}: {}", in_quotes(shown_path(asked)), error.what()));
  }
  if (!asked.empty())
    return {job.has_claimed_directory ? RunDirectory::reclaim(asked) : RunDirectory::claim(asked)};
  if (!needs_temporary_folder(job)) return {RunDirectory::claim_default(job.request.run_name())};
  std::string root = temporary_pattern(job);
  if (::mkdtemp(root.data()) == nullptr) {
    throw InputError(strf("cannot create {}: {}; set TMPDIR or give --run-dir", in_quotes(root),
                          std::strerror(errno)));
  }
  return {RunDirectory::claim(root)};
}

}  // namespace

RunClaim claim_run(const Job& job) try {
  const LaunchOptions& options = job.options();
  const bool goes_on =
      options.resume && !options.run_dir.empty() && RunDirectory(options.run_dir).holds_results();
  if (options.fork_from.empty() || goes_on) return claim_directory(job);
  const Fork fork(options.fork_from);
  std::vector<std::string> notes;
  if (!fork.config().empty() && job.request.trains_from_config())
    notes = config::check_resumable(fork.config(), job.request.config_yaml, options.fork_from);
  RunClaim claim = claim_directory(job);
  fork.copy_into(claim.directory);
  std::ranges::move(notes, std::back_inserter(claim.notes));
  // Ranks that cannot see this disk are then refused, and do not begin at step 0.
  claim.earlier.checkpoints[fork.folder()] = {fork.step(), job.machine.host};
  return claim;
} catch (const std::system_error& error) {
  throw InputError(error.what());
}

std::optional<std::string> find_orphaned_run(const Job& job) try {
  if (job.options().run_dir.empty() || job.options().resume) return std::nullopt;
  const RunDirectory run(job.options().run_dir);
  const bool is_orphaned =
      run.holds_a_run() && !is_present(run.summary()) && !run.read_id().empty();
  return is_orphaned && !run.is_in_use() ? std::optional(run.read_id()) : std::nullopt;
} catch (const std::system_error&) {
  return std::nullopt;  // claiming it says what is wrong
}

bool holds_idle_run(const fs::path& root, const std::string& id) try {
  return !root.empty() && RunDirectory(root).read_id() == id && !RunDirectory(root).is_in_use();
} catch (const std::system_error&) {
  return false;  // claiming it says what is wrong
}

RunClaim claim_to_take_over(const fs::path& root) try {
  const RunDirectory run(root);
  // A frozen coordinator keeps its claim on a shared directory, and a guest's has no events yet.
  if (run.is_in_use()) return {RunDirectory(root), read_earlier_jobs(run)};
  fs::create_directories(root);
  open_file(run.events(), O_WRONLY | O_CREAT);
  return {RunDirectory::reclaim(root), read_earlier_jobs(run)};
} catch (const std::system_error& error) {
  throw InputError(strf("cannot take over {}: {}", in_quotes(shown_path(root)), error.what()));
}

std::optional<std::string> check_hosts_directory(const RunReference& run,
                                                 const JobRequest& request) {
  if (run.directory.empty()) return std::nullopt;
  const RunDirectory here(run.directory);
  const bool is_first_host = !request.host_name.empty() && request.rendezvous.node_rank == 0;
  try {
    // Logs alone are no loss to a resume, which gives each of its attempts a new folder.
    const bool is_in_the_way =
        here.holds_results() || (!run.is_resumed && (here.holds_a_run() || is_present(here.id())));
    if (here.read_id() != run.id && is_in_the_way && !(run.may_adopt && is_first_host)) {
      throw InputError(
          strf("its own {} holds another run; move that away, or name another --run-dir",
               in_quotes(run.directory)));
    }
    const bool resumes =
        is_first_host && request.target.empty() && (run.is_resumed || run.may_adopt);
    return resumes ? here.check_resuming_loses_nothing(request.saves_checkpoints) : std::nullopt;
  } catch (const std::system_error& error) {
    throw InputError(error.what());
  }
}

void mark_hosts_directory(const RunReference& run) {
  const RunDirectory here(run.directory);
  try {
    fs::create_directories(here.root());
    // Another launcher on this machine may be writing the same, so no temporary name is shared.
    if (!run.id.empty() && here.read_id() != run.id) overwrite_file(here.id(), run.id + '\n');
  } catch (const std::system_error& error) {
    throw InputError(strf("cannot create the run directory {}: {}", in_quotes(run.directory),
                          error.code().message()));
  }
}

}  // namespace dtrain::launch
