#pragma once

#include "dtrain/run_directory.h"
#include "dtrain/tasks/task.h"

// What a run keeps of its model besides checkpoints, and the way back.
namespace dtrain::detail {

/// Writes model.json, and for a gpt the config.json of Transformers. A failure is a warning.
void save_description(const RunDirectory& run, const TaskRequest& request);

/// Writes model.safetensors.
void save_final_weights(const RunDirectory& run, Task& task, std::int64_t step);

enum class WhichWeights { kBest, kLast };

/// The content of a safetensors file like model.safetensors, from that or from a checkpoint. Its
/// metadata has the "source". Throws InputError.
std::string pack_weights(const RunDirectory& run, const Config& config, WhichWeights which);

/// Loads such content, and returns its source.
std::string unpack_weights(const std::string& packed, Task& task);

}  // namespace dtrain::detail
