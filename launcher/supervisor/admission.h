#pragma once

#include "launcher/supervisor/messages.h"
#include "launcher/supervisor/verdict.h"

namespace dtrain::launch {

/// Whether a job that resumes a run has been found to fit it. Much of that only the ranks can tell,
/// once they have read their data and the checkpoint. It does no I/O.
class Admission {
 public:
  Admission(bool resumes, bool is_worker) : resumes_(resumes), is_worker_(is_worker) {}

  /// Returns whether the job is now to be recorded as the run's latest. A script or program may
  /// never restore anything, so that is as soon as it has started.
  bool on_report(const NodeReport& report) {
    const auto* const restore = std::get_if<runtime::RestoreEnded>(&report);
    has_started_ = has_started_ || std::holds_alternative<RankStarted>(report);
    if (restore != nullptr) (restore->is_accepted ? has_restored_ : has_objected_) = true;
    return is_worker_ ? has_restored_ : has_started_;
  }

  /// Marks the verdict of a job that never got to go on with the run.
  Verdict judge(Verdict verdict) const {
    if (!resumes_ || has_restored_ || !verdict.failure || verdict.restarts > 0) return verdict;
    verdict.is_refused =
        !has_started_ || has_objected_ || (is_worker_ && verdict.failure->permanent);
    if (verdict.is_refused) verdict.failure->log_dir.clear();
    return verdict;
  }

 private:
  bool resumes_;
  bool is_worker_;
  bool has_started_ = false;
  bool has_restored_ = false;
  bool has_objected_ = false;
};

}  // namespace dtrain::launch
