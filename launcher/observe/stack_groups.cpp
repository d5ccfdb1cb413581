#include "launcher/observe/stack_groups.h"

#include <algorithm>
#include <map>

#include "dtrain/text.h"
#include "launcher/supervisor/collectives.h"
#include "launcher/supervisor/stacks.h"

namespace dtrain::launch {
namespace {

std::string indented(const Place& place, std::string_view indent) {
  std::string text;
  for (const std::string& frame : place) text += strf("{}{}\n", indent, frame);
  return text;
}

std::string describe_rank(const RankProgress& seen, bool with_all_threads) {
  const auto call = awaited_call(seen.collectives);
  const Place place = place_of(seen);
  std::string text = (call ? ", waiting in " + describe(*call) : "") + ":\n";
  text += indented(place.empty()
                       ? Place{"no stack: it is stopped, or runs no Python with the probe in it"}
                       : place,
                   "  ");
  const std::vector<Place> threads = threads_in(seen.stacks);
  for (std::size_t index = 1; with_all_threads && index < threads.size(); ++index)
    text += "  another thread:\n" + indented(threads[index], "    ");
  for (const LoaderWorker& worker :
       with_all_threads ? seen.loader_workers : find_stuck_workers(seen))
    text += strf("  {}:\n{}", describe(worker), indented(threads_in(worker.stack)[0], "    "));
  return text;
}

}  // namespace

std::string describe_stacks(const Survey& survey, const std::vector<int>& ranks,
                            bool with_all_threads) {
  std::map<int, std::string> by_rank;
  for (const int rank : ranks) by_rank[rank] = ":\n  its node did not answer\n";
  for (const RankProgress& seen : survey.ranks)
    by_rank[seen.rank] = describe_rank(seen, with_all_threads);
  std::map<std::string, std::vector<int>> by_place;
  for (const auto& [rank, place] : by_rank) by_place[place].push_back(rank);
  std::map<std::pair<std::size_t, int>, std::string> ordered;
  for (const auto& [place, group] : by_place)
    ordered[{group.size(), group[0]}] = describe_ranks(group) + place;
  std::vector<std::string> parts;
  if (!survey.stall.empty()) parts.push_back(strf("stalled: {}\n", printable(survey.stall)));
  for (const auto& [order, part] : ordered) parts.push_back(part);
  return join(parts, "\n");
}

}  // namespace dtrain::launch
