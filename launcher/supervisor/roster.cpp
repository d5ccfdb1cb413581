#include "launcher/supervisor/roster.h"

#include <algorithm>
#include <utility>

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
  std::string name = names_.contains(node.host) ? strf("{} ({})", node.host, node.id) : node.host;
  (nodes_[node.id] = node).name = *names_.insert(std::move(name)).first;
  if (node.node_rank) by_node_rank_[*node.node_rank] = node.id;
  return std::nullopt;
}

std::optional<Node> Roster::remove(NodeId id) {
  auto entry = nodes_.extract(id);
  if (!entry) return std::nullopt;
  if (entry.mapped().node_rank) by_node_rank_.erase(*entry.mapped().node_rank);
  names_.erase(entry.mapped().name);
  return std::move(entry.mapped());
}

bool Roster::has_all_expected() const {
  return expected_.empty() ||
         std::cmp_equal(
             std::distance(by_node_rank_.begin(),
                           by_node_rank_.lower_bound(static_cast<int>(expected_.size()))),
             expected_.size());
}

bool Roster::leave_out(const std::string& name) {
  if (is_left_out({.name = name})) return false;
  left_out_.push_back(name);
  return true;
}

bool Roster::is_left_out(const Node& node) const {
  return std::ranges::count(left_out_, node.name) > 0;
}

bool Roster::can_do_without(const std::string& name) const {
  return std::ranges::count_if(nodes_, [&](const auto& entry) {
           return entry.second.name != name && !is_left_out(entry.second);
         }) >= min_;
}

std::vector<Node> Roster::all() const {
  std::vector<Node> nodes;
  nodes.reserve(nodes_.size());
  for (const auto& entry : nodes_) nodes.push_back(entry.second);
  return nodes;
}

void Roster::note_places(const std::vector<Node>& line) {
  for (auto& entry : nodes_) entry.second.last_place.reset();
  for (int place = 0; const Node& node : line) nodes_.at(node.id).last_place = place++;
}

std::vector<Node> Roster::line_up() const {
  std::vector<Node> waiting = all();
  const auto left_out = std::ranges::stable_partition(
      waiting, [this](const Node& node) { return !is_left_out(node); });
  const auto needed =
      std::max<std::ptrdiff_t>(left_out.begin() - waiting.begin(), std::min(min_, size()));
  waiting.erase(waiting.begin() + needed, waiting.end());

  // Nodes that have no place fill the gaps, so a replacement takes that of the one it replaces.
  std::map<int, Node> places;
  for (const auto wish : {&Node::node_rank, &Node::last_place}) {
    std::erase_if(waiting, [&](const Node& node) {
      const int place = (node.*wish).value_or(max_);
      return place < max_ && places.try_emplace(place, node).second;
    });
  }
  for (int gap = 0; const Node& node : waiting) {
    while (places.contains(gap)) ++gap;
    if (gap < max_) places[gap] = node;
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
