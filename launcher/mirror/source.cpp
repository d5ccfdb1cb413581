#include "launcher/mirror/source.h"

#include <unistd.h>

#include <algorithm>
#include <ranges>

#include "dtrain/error.h"
#include "dtrain/text.h"
#include "launcher/mirror/mirror_process.h"
#include "launcher/observe/saves.h"
#include "runtime/checkpoint/folder.h"

namespace dtrain::launch {

ScratchFolder::ScratchFolder(const std::string& purpose, const fs::path& in) {
  std::string name = in / strf("dtrain-{}-XXXXXX", purpose);
  if (::mkdtemp(name.data()) == nullptr) {
    throw InputError(strf("cannot make a folder in {}: {}", in_quotes(in.native()),
                          std::generic_category().message(errno)));
  }
  path_ = name;
}

ScratchFolder::~ScratchFolder() {
  std::error_code ignored;
  fs::remove_all(path_, ignored);
}

std::pair<std::string, std::string> split_at_step(const std::string& text) {
  const std::size_t at = text.rfind('@');
  std::error_code ignored;
  if (at == std::string::npos || contains(text.substr(at), "/") || fs::exists(text, ignored))
    return {text, ""};
  const std::string wanted = to_lower(text.substr(at + 1));
  if (const auto step = to_integer(wanted); step && *step >= 0)
    return {text.substr(0, at), std::to_string(*step)};
  if (wanted != "best")
    throw InputError(strf("{} must end in @ and a step, or in @best", in_quotes(text)));
  return {text.substr(0, at), wanted};
}

Source::Source(const std::string& text, Use use) {
  auto [place, wanted] = split_at_step(text);
  if (is_url(place) && (use == Use::kReading || !wanted.empty())) {
    fetch(place, wanted);
    if (use == Use::kReading || checkpoint_.parent_path().filename() != runtime::kAfterLoopName)
      return;
  }
  if (is_url(place))
    throw InputError(strf("name a step of the loop, as in {}@100", printable(place)));
  run_ = RunDirectory(place);
  if (wanted.empty() && is_checkpoint(place) && use == Use::kReading) {
    checkpoint_ = place;
    return;
  }
  std::vector<Save> saves = fs::is_directory(place) ? list_saves(run_) : std::vector<Save>();
  std::erase_if(saves, [&](const Save& one) {
    if (fs::path(one.folder).filename() != runtime::kAfterLoopName) return false;
    // The loop may have gone on since.
    return use == Use::kTraining ||
           (wanted.empty() && std::ranges::any_of(saves, [&](const Save& other) {
              return other.folder == fs::path(one.folder).parent_path() && other.step > one.step;
            }));
  });
  if (saves.empty()) throw InputError(strf("{} holds no checkpoint", in_quotes(place)));
  const auto found = std::find_if(saves.rbegin(), saves.rend(), [&](const Save& one) {
    return wanted.empty() || (wanted == "best" ? one.is_best : wanted == std::to_string(one.step));
  });
  if (found == saves.rend() && wanted == "best")
    throw InputError(strf("no checkpoint of {} has a score; name a step", in_quotes(place)));
  if (found == saves.rend()) {
    std::vector<std::string> steps;
    for (const Save& one : saves | std::views::reverse | std::views::take(12))
      steps.push_back(std::to_string(one.step));
    throw InputError(
        strf("{} has no checkpoint of step {}; its latest are {}, and `dtrain "
             "checkpoints` lists all",
             in_quotes(place), wanted, join(steps, ", ")));
  }
  checkpoint_ = found->path;
  if (checkpoint_.empty()) fetch(read_mirror_state(run_).value().url, std::to_string(found->step));
}

void Source::fetch(const std::string& url, const std::string& wanted) {
  run_ = RunDirectory(scratch_.emplace("fetched").path());
  checkpoint_ = fetch_from_mirror(url, run_.root(), wanted);
}

}  // namespace dtrain::launch
