#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

namespace dtrain::launch {

using NodeId = int;

struct Node {
  NodeId id = 0;
  std::string host;
  int ranks = 1;
  std::optional<int>
      node_rank;  ///< Where it asks to stand. Nodes without one follow, as they came.
};

/// The nodes that belong to a job now. It does no I/O.
class Roster {
 public:
  /// `expected` names the nodes by node rank, where they are known.
  Roster(int min, int max, std::vector<std::string> expected)
      : min_(min), max_(max), expected_(std::move(expected)) {}

  /// Returns why not, if the node cannot join. An elastic job takes more than `max`, as spares.
  std::optional<std::string> add(const Node& node);
  std::optional<Node> remove(NodeId id);

  int size() const { return static_cast<int>(nodes_.size()); }

  /// The nodes of the next attempt, in rank order.
  std::vector<Node> line_up() const;

  /// Who has joined, and who of `needed` nodes is missing.
  std::string describe(int needed) const;

 private:
  int min_;
  int max_;
  std::vector<std::string> expected_;
  std::map<NodeId, Node> nodes_;
  std::map<int, NodeId> by_node_rank_;
};

}  // namespace dtrain::launch
