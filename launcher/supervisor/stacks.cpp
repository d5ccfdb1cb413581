#include "launcher/supervisor/stacks.h"

#include <algorithm>

#include "dtrain/text.h"
#include "runtime/rank/progress.h"

namespace dtrain::launch {
namespace {

bool is_frame(const std::string& line) { return contains(line, "File \""); }

bool is_pythons(const std::string& frame) {
  return contains(frame, "File \"<") || contains(frame, "/_dtrain/") ||
         (!contains(frame, "-packages/") &&
          (contains(frame, "/lib/python3") || contains(frame, "/lib64/python3")));
}

}  // namespace

// faulthandler lists the main thread last. Below a forked rank's frames are the template's, and
// below a loader worker's are those of the rank that forked it.
std::vector<Place> threads_in(const std::string& dump) {
  std::vector<Place> threads;
  bool is_below_the_program = false;
  for (const std::string& line : split(dump, '\n')) {
    if (line.ends_with("(most recent call first):")) {
      threads.emplace(threads.begin());
      is_below_the_program = false;
    }
    is_below_the_program =
        is_below_the_program || contains(line, "/_dtrain/standby/program.py") ||
        (contains(line, "/multiprocessing/process.py") && line.ends_with(" in run"));
    if (!threads.empty() && line.starts_with("  File ") && !is_below_the_program &&
        !contains(line, "/_dtrain/"))
      threads[0].push_back(printable(trim(line)));
  }
  if (threads.empty()) threads.emplace_back();
  threads.erase(std::remove(threads.begin() + 1, threads.end(), Place{}), threads.end());
  return threads;
}

Place place_of(const RankProgress& seen) {
  if (seen.phases_entered == 0) return threads_in(seen.stacks)[0];
  return {seen.step == 0 ? describe(seen.phase)
                         : strf("at step {}, {}", seen.step, describe(seen.phase))};
}

std::size_t find_own_frame(const std::vector<std::string>& lines, bool is_innermost_first) {
  for (const std::string_view library : {"-packages/", "-packages/torch/"}) {
    for (std::size_t depth = 0; depth < lines.size(); ++depth) {
      const std::size_t at = is_innermost_first ? depth : lines.size() - 1 - depth;
      if (is_frame(lines[at]) && !is_pythons(lines[at]) && !contains(lines[at], library)) return at;
    }
  }
  return lines.size();
}

Place abridge(const Place& place, std::size_t most) {
  Place kept(place.begin(),
             place.begin() + static_cast<std::ptrdiff_t>(std::min(most, place.size())));
  if (const std::size_t own = find_own_frame(place, /*is_innermost_first=*/true);
      own >= most && own < place.size()) {
    kept[most - 2] = "...";
    kept[most - 1] = place[own];
  }
  return kept;
}

std::string in_brief(const Place& place) {
  const std::size_t own = find_own_frame(place, /*is_innermost_first=*/true);
  if (own == place.size() || own == 0) return place[0];
  return strf("in {}, called from {}", place[0].substr(place[0].rfind(' ') + 1), place[own]);
}

std::vector<LoaderWorker> find_stuck_workers(const RankProgress& seen) {
  const auto is_in = [](const Place& place, std::string_view function) {
    return std::ranges::any_of(place, [&](const auto& frame) { return frame.ends_with(function); });
  };
  if (!is_in(place_of(seen), " in _get_data")) return {};
  std::vector<LoaderWorker> workers = seen.loader_workers;
  // An idle worker waits, in the standard library, for its loop to be given the next batch.
  std::erase_if(workers, [](const LoaderWorker& worker) {
    const Place place = threads_in(worker.stack)[0];
    const auto outside = std::ranges::find_if_not(place, is_pythons);
    return outside != place.end() && outside->ends_with(" in _worker_loop");
  });
  return workers;
}

std::string describe(const LoaderWorker& worker) {
  return strf("DataLoader worker {} (pid {})", printable(worker.id), worker.pid);
}

}  // namespace dtrain::launch
