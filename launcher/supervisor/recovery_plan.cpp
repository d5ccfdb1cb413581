#include "launcher/supervisor/recovery_plan.h"

#include <algorithm>
#include <tuple>

namespace dtrain::launch {
namespace {

using runtime::Recovery;

struct FoundPart {
  runtime::CopyEndpoint node;
  const runtime::HeldPart* part = nullptr;
};

/// Nothing if a part is missing. Of a part and its copy, the one with the shared state is taken.
std::optional<Recovery::Snapshot> assemble(std::vector<FoundPart> parts) {
  std::ranges::stable_partition(parts, [](const FoundPart& one) { return one.part->has_shared; });
  const runtime::HeldPart& first = *parts.at(0).part;
  Recovery::Snapshot snapshot{first.id, first.step};
  std::set<int> ranks;
  for (const auto& [node, part] : parts) {
    if (part->ranks.empty() || ranks.contains(part->ranks[0])) continue;
    ranks.insert(part->ranks.begin(), part->ranks.end());
    snapshot.sources.push_back({node, part->ranks, part->has_shared});
  }
  const bool is_whole = std::ssize(ranks) == first.world_size && first.has_shared;
  return is_whole ? std::optional(snapshot) : std::nullopt;
}

}  // namespace

std::vector<PlannedRecovery> plan_recoveries(const std::map<NodeId, runtime::Holdings>& holdings) {
  std::map<std::string, PlannedRecovery> plans;
  std::map<std::tuple<int, std::int64_t, std::string>, std::vector<FoundPart>> oldest_first;
  for (const auto& [node, held] : holdings) {
    if (held.endpoint.port == 0) continue;
    for (const runtime::HeldPart& part : held.parts)
      oldest_first[{part.attempt, part.id.number, part.id.series}].push_back(
          {held.endpoint, &part});
    for (const auto& [folder, step] : held.checkpoints) {
      auto& newest = plans[folder].recovery.checkpoint;
      if (!newest || step > newest->step) newest = {held.endpoint, step};
    }
  }
  for (const auto& [order, parts] : oldest_first) {
    const auto snapshot = assemble(parts);
    if (!snapshot) continue;
    PlannedRecovery& plan = plans[snapshot->id.folder()];
    plan.recovery.snapshot = snapshot;
    plan.age_seconds = 0;
    for (const FoundPart& found : parts)
      plan.age_seconds = std::max(plan.age_seconds, found.part->age_seconds);
  }
  std::vector<PlannedRecovery> all;
  all.reserve(plans.size());
  for (auto& [folder, plan] : plans) all.emplace_back(std::move(plan)).recovery.folder = folder;
  return all;
}

}  // namespace dtrain::launch
