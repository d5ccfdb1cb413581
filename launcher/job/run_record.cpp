#include "launcher/job/run_record.h"

#include <cstdlib>
#include <cstring>

#include <nlohmann/json.hpp>

#include "dtrain/error.h"
#include "dtrain/text.h"

namespace dtrain::launch {
namespace {

bool is_temporary(const Job& job) {
  return job.options().run_dir.empty() && job.request.config_yaml.empty();
}

fs::path temporary_pattern(const Job& job) {
  const std::string base = value_of(job.machine.environment, "TMPDIR");
  std::error_code ignored;
  return fs::path(fs::is_directory(base, ignored) ? base : "/tmp") / "dtrain-XXXXXX";
}

RunDirectory claim_directory(const Job& job) {
  if (!job.options().run_dir.empty()) return RunDirectory::claim(job.options().run_dir);
  if (!is_temporary(job)) return RunDirectory::claim_default(job.request.name);
  std::string root = temporary_pattern(job);
  if (::mkdtemp(root.data()) == nullptr) {
    throw InputError(strf("cannot create {}: {}; set TMPDIR or give --run-dir", in_quotes(root),
                          std::strerror(errno)));
  }
  return RunDirectory(root);
}

JobPaths paths_in(const RunDirectory& directory, const Job& job) {
  return {.run_dir = directory.root(), .logs = directory.logs(), .is_temporary = is_temporary(job)};
}

Json to_json(const Failure& failure) {
  return {{"rank", failure.rank},
          {"host", failure.host},
          {"kind", name_of(failure.kind)},
          {"detail", failure.detail()},
          {"pid", failure.pid},
          {"quote", failure.quote},
          {"logs", failure.log_dir},
          {"also_failed", failure.also_failed},
          {"lost_peer", failure.lost_peer},
          {"stopped", failure.stopped}};
}

}  // namespace

JobPaths preview_paths(const Job& job) {
  fs::path root = job.options().run_dir;
  if (root.empty())
    root =
        is_temporary(job) ? temporary_pattern(job) : RunDirectory::default_path(job.request.name);
  return paths_in(RunDirectory(root), job);
}

RunRecord::RunRecord(const Job& job, std::function<void(const std::string&)> warn)
    : directory_(claim_directory(job)),
      paths_(paths_in(directory_, job)),
      warn_(std::move(warn)),
      events_(directory_.events()) {
  if (!job.request.config_yaml.empty()) {
    replace_file(directory_.config(), job.request.config_yaml, Durability::kProcessCrash);
  }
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
  const Json summary{{"format_version", RunDirectory::kFormatVersion},
                     {"status", name_of(verdict.status)},
                     {"exit_code", verdict.exit_code},
                     {"restarts", verdict.restarts},
                     {"world_size", verdict.world_size},
                     {"root_cause", verdict.failure ? to_json(*verdict.failure) : Json()}};
  try {
    replace_file(directory_.summary(), to_text(summary, 2) + '\n', Durability::kProcessCrash);
  } catch (const std::system_error& error) {
    warn_(error.what());
  }
}

void RunRecord::remove_if_temporary() const {
  std::error_code ignored;
  if (paths_.is_temporary) fs::remove_all(directory_.root(), ignored);
}

}  // namespace dtrain::launch
