#pragma once

#include <vector>

#include "dtrain/config/load.h"

// Defaults that depend on other settings. They apply to keys that the user has not given, and of
// two for one key the first counts.
namespace dtrain::config {

/// Those that follow from `config`, from a gpt's initial weights and from the run that it resumes.
std::vector<Setting> inferred_settings(const Config& config);

/// What a run inferred when it began, by the config that it saved.
std::vector<Setting> settings_of_run(const Node& saved);

}  // namespace dtrain::config
