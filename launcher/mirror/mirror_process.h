#pragma once

#include <functional>
#include <map>

#include "launcher/plan/job.h"
#include "launcher/process/side_process.h"
#include "launcher/supervisor/actions.h"

namespace dtrain::launch {

/// launcher/python/_dtrain/mirror/process.py, which talks over its standard input.
class MirrorPython : public SideProcess {
 public:
  MirrorPython(asio::io_context& io, const Machine& machine, const Environment& environment,
               std::vector<std::string> arguments, Receiver receiver, std::function<void()> on_gone)
      : SideProcess(io,
                    python_command(machine, environment, "mirror.process", std::move(arguments)),
                    environment, {STDIN_FILENO}, std::move(receiver), std::move(on_gone)) {}
};

/// Throws InputError unless it is a URL without credentials.
void check_mirror_url(const std::string& url);

/// Makes `folder` look like the mirrored run, with only the checkpoint that is `wanted`: a step,
/// "best", "" for the latest, or "list" for none. Returns its path. Throws InputError.
fs::path fetch_from_mirror(const std::string& url, const fs::path& folder,
                           const std::string& wanted);

/// Keeps a job's mirror beside the job, so that no step ever waits for it.
class MirrorProcess {
 public:
  /// Steps by their folder, relative to the run directory.
  using Steps = std::map<std::string, std::int64_t>;

  struct Callbacks {
    std::function<void(const std::string&)> say;
    /// The mirror is this job's, and the run directory has what a resume needs.
    std::function<void(const Steps& fetched)> on_ready;
    /// It does no more. The problem is empty if it has finished, and all has arrived.
    std::function<void(const std::string& problem)> on_ended;
    std::function<void(NodeId, const CarryFile&)> ask;
  };

  /// `job` must outlive it. `is_under_way` if another coordinator has begun the job.
  MirrorProcess(asio::io_context& io, const Job& job, bool is_under_way, Callbacks callbacks);

  /// That node has the ranks from this one on, and uploads their files. The owner's own has none.
  void place(int first_rank, std::optional<NodeId> node);
  void on_carried(const FileCarried& carried);
  void on_node_lost(NodeId node);

  /// No more will be saved, and these are the latest that have been.
  void finish(const Steps& saved);

 private:
  void start(const std::string& mode);
  void on_gone();
  void end(const std::string& problem);
  void ask(int rank, const CarryFile& order);
  std::string masked(const std::string& text) const;

  const Job& job_;
  Callbacks callbacks_;
  asio::io_context& io_;
  std::optional<MirrorPython> python_;
  Alarm alarm_;
  std::optional<Steps> saved_;
  std::map<int, std::optional<NodeId>> carriers_{{0, std::nullopt}};  // by first rank
  std::map<std::string, NodeId> asked_;                               // by key
  bool is_ready_ = false;
  int restarts_ = 0;
};

}  // namespace dtrain::launch
