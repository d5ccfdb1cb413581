#pragma once

#include <map>
#include <optional>

#include "dtrain/formats/tensorboard.h"
#include "dtrain/json.h"
#include "dtrain/run_directory.h"

namespace dtrain::detail {

/// Whether dtrain has written metrics in that folder.
bool has_own_metrics(const fs::path& folder);

/// `metrics.jsonl` and `tensorboard/` in a folder. If the user has a file of that name, the lines
/// go to another. Failing to write is reported once, and is no error.
class MetricsFile {
 public:
  using Scalars = std::map<std::string, double>;

  /// If `resumed_step` is given, what was logged after it is dropped.
  MetricsFile(const fs::path& folder, std::optional<std::int64_t> resumed_step);

  /// `line` has a `split` and a `step`. TensorBoard gets the `scalars`.
  void append(const Json& line, const Scalars& scalars);

  /// The same, but a line that has this split and step takes the values in.
  void merge(const Json& line, const Scalars& scalars);

 private:
  void leave_users_file();
  void check_still_ours();
  bool merge_into_earlier(const Json& line);
  void write_events(const Json& line, const Scalars& scalars);
  void complain(const std::exception& error);

  RunDirectory run_;
  fs::path path_;
  std::uintmax_t bytes_ = 0;  // as this object left the file
  std::optional<JsonLines> lines_;
  std::optional<formats::EventFile> events_;
  double opened_at_;
  std::map<std::string, std::int64_t> last_steps_;  // by split, as far as they are known
  std::map<std::string, std::int64_t> first_repeated_;
  bool has_complained_ = false;
};

}  // namespace dtrain::detail
