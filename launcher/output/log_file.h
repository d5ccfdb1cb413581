#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>

#include "dtrain/files.h"

namespace dtrain::launch {

/// A log that is made on its first write, and whose failure never stops the job.
class LogFile {
 public:
  using OnError = std::function<void(const std::string& message)>;

  /// An empty `path` discards everything. Once the file exceeds `limit` bytes it is renamed to
  /// `<path>.1`, replacing the one before. `on_error` hears of the first failed write.
  LogFile(fs::path path, std::optional<std::uint64_t> limit, OnError on_error)
      : path_(std::move(path)), limit_(limit), on_error_(std::move(on_error)) {}

  /// Even an empty write creates the file.
  void write(std::string_view bytes);

 private:
  void write_or_throw(std::string_view bytes);

  fs::path path_;
  std::optional<std::uint64_t> limit_;
  OnError on_error_;
  UniqueFd file_;
  std::uint64_t size_ = 0;
};

}  // namespace dtrain::launch
