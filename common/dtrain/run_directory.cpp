#include "dtrain/run_directory.h"

#include <fcntl.h>

#include <array>
#include <cerrno>
#include <ctime>

#include <nlohmann/json.hpp>

#include "dtrain/error.h"
#include "dtrain/json.h"
#include "dtrain/text.h"

namespace dtrain {
namespace {

[[noreturn]] void refuse_unwritable(const fs::path& root, const std::error_code& error) {
  throw InputError(strf("cannot write in the run directory {}: {}; name another with --run-dir",
                        in_quotes(root.native()), error.message()));
}

[[noreturn]] void refuse_taken(const fs::path& root, const fs::path& file) {
  throw InputError(
      strf("the run directory {} already holds {}, and a run never overwrites another; name a new "
           "directory with --run-dir, or continue this one with --resume",
           in_quotes(root.native()), file.filename().native()));
}

// Unlike flock, a lock of this kind can be looked at without taking it.
flock whole_file_lock() { return {.l_type = F_WRLCK, .l_whence = SEEK_SET}; }

void check_format(const RunDirectory& run) {
  const Json summary = Json::parse(try_read_file(run.summary()).value_or(""), nullptr, false);
  if (!summary.contains("format_version") ||
      summary["format_version"] <= RunDirectory::kFormatVersion)
    return;
  throw InputError(strf("{} has format version {}, and this dtrain knows up to {}; upgrade dtrain",
                        in_quotes(run.root().native()), to_text(summary["format_version"]),
                        RunDirectory::kFormatVersion));
}

}  // namespace

fs::path RunDirectory::default_path(const std::string& name) {
  const std::time_t now = std::time(nullptr);
  std::tm local{};
  ::localtime_r(&now, &local);
  std::array<char, 32> stamp{};
  const std::size_t length = std::strftime(stamp.data(), stamp.size(), "%Y%m%d-%H%M%S", &local);
  return fs::path("runs") /
         strf("{}-{}", replace_all(name, "/", "_"), std::string_view(stamp.data(), length));
}

RunDirectory RunDirectory::claim(const fs::path& root) {
  RunDirectory run(root);
  std::error_code error;
  fs::create_directories(root, error);
  if (error) refuse_unwritable(root, error);
  for (const auto& file :
       {run.config(), run.metrics(), run.summary(), run.model(), run.checkpoints()}) {
    if (fs::exists(file, error)) refuse_taken(root, file);
  }
  run.lock(O_EXCL);
  return run;
}

RunDirectory RunDirectory::reclaim(const fs::path& root) {
  RunDirectory run(root);
  if (!run.holds_a_run()) return claim(root);
  check_format(run);
  run.lock(0);
  return run;
}

void RunDirectory::lock(int open_flags) {
  claim_.reset(::open(events().c_str(), O_WRONLY | O_CREAT | O_CLOEXEC | open_flags, 0666));
  if (!claim_ && errno == EEXIST) refuse_taken(root_, events());
  if (!claim_) refuse_unwritable(root_, {errno, std::generic_category()});
  // Some network file systems have no locks, which is no reason not to train.
  flock wanted = whole_file_lock();
  if (::fcntl(claim_.get(), F_OFD_SETLK, &wanted) != 0 && (errno == EAGAIN || errno == EACCES)) {
    throw InputError(
        strf("another job is using the run directory {}; wait for it, or end it with dtrain stop",
             in_quotes(root_.native())));
  }
}

bool RunDirectory::holds_a_run() const {
  std::error_code ignored;
  return fs::exists(events(), ignored) || fs::exists(config(), ignored);
}

void RunDirectory::check_resuming_loses_nothing() const {
  std::error_code ignored;
  if (!fs::exists(model(), ignored) || !list_directory(checkpoints()).empty()) return;
  throw InputError(
      strf("{} has a finished model but no checkpoint to go on from; start a new run with "
           "model.weights={}",
           in_quotes(shown_path(root_)), shell_quote(shown_path(model()))));
}

bool RunDirectory::is_in_use() const {
  const UniqueFd file(::open(events().c_str(), O_RDONLY | O_CLOEXEC));
  flock found = whole_file_lock();
  return file && ::fcntl(file.get(), F_OFD_GETLK, &found) == 0 && found.l_type != F_UNLCK;
}

RunDirectory RunDirectory::fold(std::int64_t number) const {
  return RunDirectory(root_ / strf("fold-{}", number));
}

RunDirectory RunDirectory::claim_default(const std::string& name) {
  const fs::path first = default_path(name);
  fs::path root = first;
  std::error_code error;
  for (int suffix = 2; !fs::create_directories(root, error); ++suffix) {
    if (error) refuse_unwritable(root, error);
    root = strf("{}-{}", first.native(), suffix);
  }
  return claim(root);
}

}  // namespace dtrain
