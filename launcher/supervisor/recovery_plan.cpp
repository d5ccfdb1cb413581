#include "launcher/supervisor/recovery_plan.h"

#include <algorithm>
#include <tuple>

namespace dtrain::launch {
namespace {

using runtime::Recovery;

struct FoundPart {
  NodeId holder = 0;
  runtime::CopyEndpoint node;
  const runtime::HeldPart* part = nullptr;
};

/// Nothing if a part is missing. Of a part and its copy, the one with the shared state is taken.
std::optional<Recovery::Snapshot> assemble(std::vector<FoundPart> parts) {
  std::ranges::stable_partition(parts, [](const FoundPart& one) { return one.part->has_shared; });
  const runtime::HeldPart& first = *parts.at(0).part;
  Recovery::Snapshot snapshot{first.id, first.step};
  std::set<int> ranks;
  for (const auto& [holder, node, part] : parts) {
    if (part->ranks.empty() || ranks.contains(part->ranks[0])) continue;
    ranks.insert(part->ranks.begin(), part->ranks.end());
    snapshot.sources.push_back({node, part->ranks, part->has_shared});
  }
  const bool is_whole = std::ssize(ranks) == first.world_size && first.has_shared;
  return is_whole ? std::optional(snapshot) : std::nullopt;
}

std::vector<PlannedRecovery::Part> find_lone_parts(const std::vector<FoundPart>& parts) {
  std::map<int, std::set<NodeId>> holders;  // by first rank
  std::map<NodeId, int> with_shared;
  for (const auto& [holder, node, part] : parts) {
    holders[part->ranks.at(0)].insert(holder);
    if (part->has_shared) with_shared[holder] = part->ranks[0];
  }
  std::vector<PlannedRecovery::Part> lone;
  if (with_shared.size() == 1) {
    const auto [holder, rank] = *with_shared.begin();
    lone.push_back({holder, rank, /*with_shared=*/true});
    holders.erase(rank);
  }
  for (const auto& [rank, nodes] : holders) {
    if (nodes.size() == 1) lone.push_back({*nodes.begin(), rank});
  }
  return lone;
}

}  // namespace

std::map<std::string, PlannedRecovery> plan_recoveries(
    const std::map<NodeId, runtime::Holdings>& holdings, const Marks& marks) {
  std::map<std::string, PlannedRecovery> plans;
  using Order = std::tuple<bool, std::int64_t, int, std::int64_t, std::string>;
  std::map<Order, std::vector<FoundPart>> worst_first;
  for (const auto& [node, held] : holdings) {
    if (held.endpoint.port == 0) continue;
    for (const runtime::HeldPart& part : held.parts) {
      const auto mark = marks.find(part.id.folder());
      const bool is_sound = mark == marks.end() || part.attempt >= mark->second.attempt ||
                            part.step <= mark->second.began_after;
      worst_first[{is_sound, part.step, part.attempt, part.id.number, part.id.series}].push_back(
          {node, held.endpoint, &part});
    }
    for (const auto& [folder, step] : held.checkpoints) {
      PlannedRecovery& plan = plans[folder];
      auto& newest = plan.recovery.checkpoint;
      if (!newest || step > newest->step) {
        newest = {held.endpoint, step};
        plan.checkpoint_holders.clear();
      }
      if (step == newest->step) plan.checkpoint_holders.insert(node);
    }
  }
  for (const auto& [order, parts] : worst_first) {
    const auto snapshot = assemble(parts);
    if (!snapshot) continue;
    PlannedRecovery& plan = plans[snapshot->id.folder()];
    if (!std::get<bool>(order) && plan.recovery.checkpoint) continue;
    plan.recovery.snapshot = snapshot;
    plan.lone_parts = find_lone_parts(parts);
    plan.age_seconds = 0;
    for (const FoundPart& found : parts)
      plan.age_seconds = std::max(plan.age_seconds, found.part->age_seconds);
  }
  for (auto& [folder, plan] : plans) plan.recovery.folder = folder;
  return plans;
}

}  // namespace dtrain::launch
