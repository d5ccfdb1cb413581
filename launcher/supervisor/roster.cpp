#include "launcher/supervisor/roster.h"

#include <algorithm>

#include "dtrain/text.h"
#include "launcher/supervisor/verdict.h"

namespace dtrain::launch {
namespace {

std::string some_of(std::vector<std::string> names) {
  constexpr std::size_t kMostShown = 8;
  if (names.size() > kMostShown) {
    const std::size_t more = names.size() - kMostShown;
    names.resize(kMostShown);
    names.push_back(strf("and {} more", more));
  }
  return printable(join(names, ", "));
}

}  // namespace

std::optional<std::string> Roster::add(const Node& node) {
  if (node.node_rank && by_node_rank_.contains(*node.node_rank)) {
    return strf("node rank {} is already taken by {}; give each node its own --node-rank",
                *node.node_rank, printable(nodes_.at(by_node_rank_.at(*node.node_rank)).host));
  }
  if (min_ == max_ && size() == max_)
    return strf("the job already has its {}", count_of(max_, "node"));
  nodes_[node.id] = node;
  if (node.node_rank) by_node_rank_[*node.node_rank] = node.id;
  return std::nullopt;
}

std::optional<Node> Roster::remove(NodeId id) {
  auto entry = nodes_.extract(id);
  if (!entry) return std::nullopt;
  if (entry.mapped().node_rank) by_node_rank_.erase(*entry.mapped().node_rank);
  return std::move(entry.mapped());
}

std::vector<Node> Roster::line_up() const {
  // Nodes that named no place fill the gaps, so a replacement takes the place of the one it
  // replaces.
  std::map<int, Node> places;
  for (const auto& [node_rank, id] : by_node_rank_) places[node_rank] = nodes_.at(id);
  int gap = 0;
  for (const auto& [id, node] : nodes_) {
    while (places.contains(gap)) ++gap;
    if (!node.node_rank && gap < max_) places[gap] = node;
  }
  std::vector<Node> line;
  line.reserve(places.size());
  for (const auto& place : places) line.push_back(place.second);
  return line;
}

std::string Roster::describe(int needed) const {
  std::vector<std::string> joined;
  for (const Node& node : line_up()) joined.push_back(node.host);
  std::vector<int> missing;
  std::vector<std::string> missing_names;
  for (int place = 0; place < (expected_.empty() ? max_ : std::ssize(expected_)); ++place) {
    if (by_node_rank_.contains(place)) continue;
    missing.push_back(place);
    if (!expected_.empty()) missing_names.push_back(expected_[static_cast<std::size_t>(place)]);
  }
  const bool all_have_places = !nodes_.empty() && by_node_rank_.size() == nodes_.size();
  const std::string absent = !missing_names.empty() ? some_of(missing_names)
                             : all_have_places      ? "node " + describe_ranks(missing)
                                                    : strf("{} more", needed - size());
  return strf("{} of {} joined{}; missing: {}", size(), count_of(needed, "node"),
              joined.empty() ? "" : " (" + some_of(joined) + ")", absent);
}

}  // namespace dtrain::launch
