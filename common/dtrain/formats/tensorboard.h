#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>

#include "dtrain/files.h"

namespace dtrain::formats {

/// Writes a TensorBoard event file. Throws std::system_error.
class EventFile {
 public:
  /// A new file in `folder`. TensorBoard drops what earlier files hold from `first_step` on, if
  /// that is given.
  EventFile(const fs::path& folder, std::optional<std::int64_t> first_step);

  void write(std::int64_t step, const std::map<std::string, double>& scalars);

 private:
  void write_event(std::int64_t step, const std::string& payload);

  fs::path path_;
  UniqueFd file_;
};

}  // namespace dtrain::formats
