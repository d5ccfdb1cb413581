#pragma once

#include <functional>
#include <optional>
#include <string>

#include "dtrain/json.h"
#include "launcher/job/run_claim.h"
#include "launcher/job/throughput.h"
#include "launcher/network/protocol.h"
#include "launcher/supervisor/actions.h"

namespace dtrain::launch {

/// Where the job's files would go. Touches nothing.
JobPaths preview_paths(const Job& job);

/// The paths on a node that uses the coordinator's run directory. It may or may not be the same
/// folder there. Throws InputError if it cannot be made, or holds another run.
JobPaths guest_paths(const Job& job, const RunReference& run);

/// Removes the logs of one attempt of a job that was refused.
void remove_logs(const JobPaths& paths, int attempt);

/// The launcher's files in the run directory. Once the job runs, failing to write them is
/// reported and does not stop it.
///
/// A job that resumes a run may turn out not to fit it. So the run's config and verdict stay until
/// `accept`, and `withdraw` takes back all that the job has written.
class RunRecord {
 public:
  /// Claims the directory. Throws InputError, and has then changed no file. `job` must outlive it.
  RunRecord(const Job& job, std::function<void(const std::string&)> warn);
  /// Goes on with the record of a job that is under way.
  RunRecord(const Job& job, RunClaim claim, std::function<void(const std::string&)> warn);

  const JobPaths& paths() const { return paths_; }
  const RunReference& reference() const { return reference_; }
  const EarlierJobs& earlier() const { return claim_.earlier; }

  void accept();
  void withdraw();
  /// Accepts the job, and marks the directory as a part of the run with that id.
  void belong_to(const std::string& id);

  /// As in events.jsonl, but for its time.
  Json to_json(const Record& record) const;

  /// These two return what they have written.
  protocol::Journal append(const Record& record);
  protocol::Journal append(const ThroughputMeter::Line& line);

  /// All that has been written, for nodes that may have to take the job over.
  protocol::Journal read_journal() const;
  /// What is written from now on belongs to this coordinator, and stays in `adopt`.
  void begin_own_lines();
  /// Makes this the record of another coordinator's run. Its journal takes the place of what was
  /// here before this coordinator's own lines, if it is longer. Returns whether it was.
  bool adopt(const RunReference& run, const protocol::Journal& journal);

  void write_summary(const Verdict& verdict);
  void remove_if_temporary() const;

  /// A line that ends in the command which continues the run. Empty for a script or program, unless
  /// it is known to have saved something.
  std::string how_to_resume() const;

 private:
  void begin(const Job& job);
  bool adopt_lines(const fs::path& file, const std::string& lines);
  void write_target() const;
  std::string masked(const std::string& message) const;
  Json with_quotes_masked(Json value) const;
  void write(const fs::path& file, const std::string& content) const;

  const Job& job_;
  RunClaim claim_;
  JobPaths paths_;
  RunReference reference_;
  std::string config_yaml_;
  std::optional<std::string> command_yaml_;
  std::string resume_command_;
  bool has_state_;
  std::function<void(const std::string&)> warn_;
  std::optional<JsonLines> events_;
  std::optional<JsonLines> throughput_;
  std::map<fs::path, std::size_t> inherited_bytes_;
  fs::path own_error_file_;
  bool is_accepted_ = false;
  bool has_made_id_ = false;
  bool events_have_failed_ = false;
  bool throughput_has_failed_ = false;
};

}  // namespace dtrain::launch
