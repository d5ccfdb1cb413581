#pragma once

#include <map>
#include <optional>
#include <set>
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
  std::optional<int> last_place;  ///< It keeps that if it can, and with it its ranks' standbys.
  std::string name;               ///< The roster makes this from `host`, and it is unique.
};

/// The nodes that belong to a job now. It does no I/O.
class Roster {
 public:
  /// `expected` names the nodes by node rank, where they are known.
  Roster(int min, int max, std::vector<std::string> expected)
      : min_(min), max_(max), expected_(std::move(expected)) {}

  /// Returns why not, if the node cannot join. Those beyond `max` are spares.
  std::optional<std::string> add(const Node& node);
  std::optional<Node> remove(NodeId id);

  int size() const { return static_cast<int>(nodes_.size()); }

  bool has_all_expected() const;

  /// The nodes of the next attempt, in rank order.
  std::vector<Node> line_up() const;
  void note_places(const std::vector<Node>& line);
  std::vector<Node> all() const;

  /// A node of that name, also one that joins later, is lined up only if too few others are there.
  /// Returns false if that was so already.
  bool leave_out(const std::string& name);
  const std::vector<std::string>& left_out() const { return left_out_; }
  bool can_do_without(const std::string& name) const;

  /// Who has joined, and who of `needed` nodes is missing.
  std::string describe(int needed) const;

 private:
  bool is_left_out(const Node& node) const;

  int min_;
  int max_;
  std::vector<std::string> expected_;
  std::map<NodeId, Node> nodes_;
  std::map<int, NodeId> by_node_rank_;
  std::set<std::string> names_;
  std::vector<std::string> left_out_;
};

}  // namespace dtrain::launch
