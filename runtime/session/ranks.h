#pragma once

#include <set>

#include "runtime/ipc/wire.h"
#include "runtime/session/state.h"
#include "runtime/storage/channel.h"
#include "runtime/storage/tree.h"

namespace dtrain::runtime {

/// A session's way to the other ranks and to its agent. The constructor is a collective.
class Ranks {
 public:
  /// `state` must outlive it.
  Ranks(const Tree::Options& options, State& state);

  Tree& tree() { return tree_; }
  const ListeningAddress& address() const { return address_; }
  /// The process that finishes this rank's saves.
  int keeper() const;

  /// Merges the ranks' parts, and gives all of them what rank 0 decides. `lines` are metrics, which
  /// rank 0 has written by the time that it returns.
  template <class Part, class Decide>
  auto agree(const char* subject, Tree::Wait wait, const Part& own, std::string lines,
             const Decide& decide) {
    Message<Part> sum{own};
    if (!lines.empty()) sum.lines[tree_.rank()] = std::move(lines);
    const auto merge = [&sum](std::string_view bytes) {
      auto other = wire::decode<Message<Part>>(bytes);
      sum.part.merge(other.part);
      sum.lines.merge(other.lines);
    };
    const auto pass_on = [&] {
      return tree_.rank() == 0 ? wire::encode(decide(sum.part)) : wire::encode(sum);
    };
    const std::string answer = tree_.exchange(subject, wait, merge, pass_on);
    if (tree_.rank() == 0 && !sum.lines.empty()) state_.write_lines(sum.lines);
    return wire::decode<std::decay_t<decltype(decide(own))>>(answer);
  }

  /// Whether `condition` holds on any rank. It waits for disks.
  bool any(bool condition, std::string lines = "");

  /// All the names that any rank gives, unless all ranks give the same.
  std::optional<std::set<std::string>> unite(const std::set<std::string>& names);

  /// Runs `action` on rank 0, and gives all ranks its result, or throws its InputError on all.
  std::string on_rank_0(const std::function<std::string()>& action);

  /// Has this node remember a folder's owner, in case rank 0 moves to a node with another disk.
  void remember(const fs::path& folder, const Owner& owner);
  /// What all nodes remember from earlier attempts, on rank 0. A collective.
  std::map<std::string, Owner> recall();

  void report_refusal();

 private:
  template <class Part>
  struct Message {
    Part part;
    std::map<int, std::string> lines;
  };

  void tell_agent(const channel::Request& request);

  State& state_;
  AgentConnection agent_;
  ListeningAddress address_;
  Tree tree_;
};

}  // namespace dtrain::runtime
