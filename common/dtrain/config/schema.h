#pragma once

#include <string>
#include <vector>

#include "dtrain/config/config.h"
#include "dtrain/config/field.h"

namespace dtrain::config {

/// Every setting, bound to `config`, which must outlive the result.
std::vector<Field> fields(Config& config);

/// The part of them under `launch`.
std::vector<Field> launch_fields(LaunchOptions& options);

/// Training settings that are each valid but do not fit together.
struct Conflict {
  std::string key;  ///< The one to point at.
  std::string message;
};

std::vector<Conflict> find_conflicts(const Config& config);

}  // namespace dtrain::config
