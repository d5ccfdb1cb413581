#pragma once

#include "launcher/agent/gpu_monitor.h"
#include "launcher/agent/keyboard.h"
#include "launcher/agent/local_rank.h"
#include "launcher/agent/standbys.h"

namespace dtrain::launch {

/// Finds out where a node's ranks are, from their progress, their probes and their GPUs.
class Inspector {
 public:
  using Ranks = std::vector<std::unique_ptr<LocalRank>>;

  /// All of these must outlive it.
  Inspector(const Ranks& ranks, const Keyboard& keyboard, const Standbys& standbys)
      : ranks_(ranks), keyboard_(keyboard), standbys_(standbys) {}

  /// Returns whether any answer may come.
  bool ask(Depth depth);
  void force_stacks();
  /// The bytes of the stacks so far, and whether all have answered.
  std::pair<std::size_t, bool> measure_answers();
  RanksInspected report(int attempt, Depth depth);

 private:
  const Ranks& ranks_;
  const Keyboard& keyboard_;
  const Standbys& standbys_;
  GpuMonitor gpus_;
};

}  // namespace dtrain::launch
