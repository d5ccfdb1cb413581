#pragma once

#include <memory>
#include <string>
#include <vector>

#include "launcher/output/console.h"
#include "launcher/output/log_file.h"
#include "launcher/output/rank_stream.h"
#include "launcher/plan/rank_plan.h"
#include "launcher/supervisor/messages.h"

namespace dtrain::launch {

/// An agent's side of one rank in one attempt: its output on the way to the console and the logs,
/// and the evidence that it leaves.
class LocalRank {
 public:
  /// Throws std::system_error if the system is out of descriptors.
  LocalRank(asio::io_context& io, Console& console, const Job& job, RankPlan plan, bool is_alone);
  ~LocalRank();
  LocalRank(const LocalRank&) = delete;
  LocalRank& operator=(const LocalRank&) = delete;

  const RankPlan& plan() const { return plan_; }

  /// Its stdin, stdout and stderr.
  std::vector<UniqueFd> take_descriptors();

  /// Call once it has exited. Its children may still write.
  RankEnd collect_evidence(int wait_status);

 private:
  struct Output {
    std::unique_ptr<Console::Source> console;
    std::unique_ptr<LogFile> log;
    std::unique_ptr<RankStream> stream;
  };

  void pass_on(Stream stream, std::string_view bytes);

  RankPlan plan_;
  PerStream<Output> outputs_;
  std::string stderr_tail_;
};

}  // namespace dtrain::launch
