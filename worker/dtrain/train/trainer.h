#pragma once

#include "dtrain/config/config.h"
#include "dtrain/data/dataset.h"
#include "dtrain/distributed/group.h"
#include "dtrain/metrics/evaluate.h"

namespace dtrain {

/// Trains the configured model and returns its last evaluation. Every rank of `group` calls this.
/// Rank 0 prints progress and writes metrics.jsonl and model.safetensors into `run_dir`, which
/// must exist there; the other ranks ignore it.
Evaluation train(const Config& config, const DataSplits& data, const Group& group,
                 const fs::path& run_dir);

}  // namespace dtrain
