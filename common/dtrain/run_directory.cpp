#include "dtrain/run_directory.h"

#include <fcntl.h>

#include <array>
#include <cerrno>
#include <ctime>

#include "dtrain/error.h"
#include "dtrain/text.h"

namespace dtrain {
namespace {

[[noreturn]] void refuse_unwritable(const fs::path& root, const std::error_code& error) {
  throw InputError(strf("cannot create the run directory {}: {}; name another with --run-dir",
                        in_quotes(root.native()), error.message()));
}

[[noreturn]] void refuse_taken(const fs::path& root, const fs::path& file) {
  throw InputError(
      strf("the run directory {} already holds {}, and a run never overwrites another; name a new "
           "directory with --run-dir",
           in_quotes(root.native()), file.filename().native()));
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
  for (const auto& file : {run.config(), run.metrics(), run.summary(), run.model()}) {
    if (fs::exists(file, error)) refuse_taken(root, file);
  }
  const UniqueFd claim(::open(run.events().c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666));
  if (!claim && errno == EEXIST) refuse_taken(root, run.events());
  if (!claim) refuse_unwritable(root, {errno, std::generic_category()});
  return run;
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
