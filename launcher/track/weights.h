#pragma once

#include "dtrain/files.h"

namespace dtrain::launch {

/// Writes the modules of a checkpoint as one safetensors file, whole and under the names that
/// `load_state_dict` takes. With several modules, each name begins with its module's. It holds at
/// most one tensor in memory. Returns false if there is no module. Throws std::runtime_error.
bool export_weights(const fs::path& checkpoint, const fs::path& file);

}  // namespace dtrain::launch
