#pragma once

#include <optional>
#include <string>
#include <vector>

#include "dtrain/config/config.h"

// How a folder names its training, validation and test parts. Letter case does not count.
namespace dtrain::detail {

/// The name that `data.validation` gives; empty if it is a share or unset.
std::string validation_part(const DataConfig& config);

/// What the test part may be called, the best first. The validation part is not among them.
std::vector<std::string> test_part_names(const DataConfig& config);

/// Sorted, and without what file managers and archivers leave.
std::vector<fs::path> visible_entries(const fs::path& folder);

struct PartPaths {
  fs::path train;
  std::optional<fs::path> validation;
  std::optional<fs::path> test;
};

/// For formats that have a file for each part, with one of `suffixes`, the best first. `data.path`
/// may also be one file, or a folder with only one. Throws InputError.
PartPaths find_part_files(const DataConfig& config, const std::vector<std::string>& suffixes,
                          std::vector<std::string>& warnings);

}  // namespace dtrain::detail
