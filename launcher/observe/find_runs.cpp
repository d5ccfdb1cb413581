#include "launcher/observe/find_runs.h"

#include <sys/stat.h>
#include <unistd.h>

#include <cstdlib>

#include "dtrain/text.h"
#include "launcher/observe/history.h"

namespace dtrain::launch {
namespace {

bool is_own(const fs::path& path) {
  struct stat found{};
  return ::lstat(path.c_str(), &found) == 0 && found.st_uid == ::geteuid();
}

bool may_be_run(const fs::path& path) {
  try {
    return fs::is_directory(path) && is_run(RunDirectory(path));
  } catch (const std::system_error&) {
    return true;
  }
}

}  // namespace

std::vector<fs::path> runs_in(const fs::path& folder) {
  if (is_run(RunDirectory(folder))) return {folder};
  std::vector<fs::path> runs = read_directory(folder);
  std::erase_if(runs, [](const fs::path& entry) { return !may_be_run(entry); });
  return runs;
}

std::vector<fs::path> temporary_runs() {
  constexpr std::string_view kName = RunDirectory::kTemporaryName;
  const char* const chosen = std::getenv("TMPDIR");
  std::vector<fs::path> runs;
  for (const char* const base : {chosen == nullptr ? "" : chosen, "/tmp"}) {
    for (const fs::path& entry : list_directory(base)) {
      const std::string name = entry.filename();
      if (name.size() == kName.size() && name.starts_with(kName.substr(0, kName.find('X'))) &&
          is_own(entry) && may_be_run(entry))
        runs.push_back(entry);
    }
  }
  return runs;
}

// A launcher keeps its run's events.jsonl open, and locked.
std::vector<fs::path> running_runs() {
  std::vector<fs::path> runs;
  for (const fs::path& process : list_directory("/proc")) {
    if (!to_integer(process.filename().native()) || !is_own(process)) continue;
    for (const fs::path& descriptor : list_directory(process / "fd")) {
      std::error_code is_closed;
      const fs::path file = fs::read_symlink(descriptor, is_closed);
      if (!file.is_absolute()) continue;
      const RunDirectory run(file.parent_path());
      if (file == run.events() && run.is_in_use()) runs.push_back(run.root());
    }
  }
  return runs;
}

}  // namespace dtrain::launch
