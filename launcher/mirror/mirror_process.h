#pragma once

#include <functional>
#include <map>

#include <boost/asio/posix/stream_descriptor.hpp>

#include "dtrain/json.h"
#include "launcher/agent/python_support.h"
#include "launcher/event_loop.h"
#include "launcher/plan/job.h"

// The Python that reads and writes a mirror, through fsspec. Its code is in
// launcher/python/_dtrain/mirror/.
namespace dtrain::launch {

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
  };

  /// `job` must outlive it. `is_under_way` if another coordinator has begun the job.
  MirrorProcess(asio::io_context& io, const Job& job, bool is_under_way, Callbacks callbacks);
  ~MirrorProcess() { kill(); }
  MirrorProcess(const MirrorProcess&) = delete;
  MirrorProcess& operator=(const MirrorProcess&) = delete;

  /// No more will be saved, and these are the latest that have been.
  void finish(const Steps& saved);

 private:
  void start(const std::string& mode);
  void read();
  void on_message(const Json& message);
  void on_gone();
  void end(const std::string& problem);
  void kill();
  std::string masked(const std::string& text) const;

  const Job& job_;
  Callbacks callbacks_;
  PythonSupport support_;
  asio::posix::stream_descriptor socket_;
  Alarm alarm_;
  Lifetime lifetime_;
  pid_t pid_ = 0;
  std::string unread_;
  std::string last_line_;  // that tells it to finish
  bool is_ready_ = false;
  int restarts_ = 0;
};

}  // namespace dtrain::launch
