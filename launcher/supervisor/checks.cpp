#include "launcher/supervisor/checks.h"

#include <algorithm>

#include "dtrain/text.h"

namespace dtrain::launch {
namespace {

using namespace std::chrono_literals;

constexpr Duration kTimeForOtherRanks = 1s;
// Ranks whose budgets differ take fingerprints at different rates, so some never find their match.
constexpr std::size_t kMostUnmatched = 32;

/// Ranks with equal values, the largest group first.
template <class Value>
std::vector<std::vector<int>> alike(const std::map<int, RankFingerprints>& ranks, Value value_of) {
  std::map<std::int64_t, std::vector<int>> by_value;
  for (const auto& [rank, report] : ranks) by_value[value_of(report)].push_back(rank);
  std::vector<std::vector<int>> groups;
  groups.reserve(by_value.size());
  for (auto& [value, group] : by_value) groups.push_back(std::move(group));
  std::ranges::sort(groups, {},
                    [](const auto& group) { return std::pair(-std::ssize(group), group[0]); });
  return groups;
}

}  // namespace

void Checks::begin_attempt(int world_size) {
  world_size_ = world_size;
  pending_.clear();
  fingerprints_.clear();
}

bool Checks::is_found(const std::string& kind) const {
  return std::ranges::count(found_, kind, &CheckFinding::kind) > 0;
}

void Checks::on_report(const RankFinding& report, Time now) {
  if (is_found(report.kind)) return;
  auto& [finding, due] =
      pending_
          .try_emplace(report.kind, Pending{{report.kind, report.step, {}, report.message}, kNever})
          .first->second;
  const auto place = std::ranges::lower_bound(finding.ranks, report.rank);
  if (place == finding.ranks.end() || *place != report.rank)
    finding.ranks.insert(place, report.rank);
  // One rank that trains beside others which do something else is no mistake.
  if (report.kind == "alone" && finding.ranks.size() < 2) return;
  due = std::ssize(finding.ranks) == world_size_ ? now : std::min(due, now + kTimeForOtherRanks);
}

void Checks::on_report(const RankFingerprints& report) {
  if (is_found(report.kind) || pending_.contains(report.kind)) return;
  auto& by_number = fingerprints_[{report.kind + report.subject, report.members}];
  ByRank& ranks = by_number[report.number];
  ranks[report.rank] = report;
  if (std::ssize(ranks) < (report.members.empty() ? world_size_ : std::ssize(report.members))) {
    if (by_number.size() > kMostUnmatched) by_number.erase(by_number.begin());
    return;
  }
  // Ranks that are at different points of their group's collectives say nothing about each other.
  const RankFingerprints& first = ranks.begin()->second;
  if (std::ranges::all_of(ranks, [&](const auto& one) {
        return one.second.collectives == first.collectives &&
               one.second.values.size() == first.values.size();
      }))
    report.kind == "same_data" ? compare_inputs(ranks) : compare_replicas(ranks);
  by_number.erase(by_number.begin(), by_number.upper_bound(report.number));
}

void Checks::compare_replicas(const ByRank& ranks) {
  const RankFingerprints& first = ranks.begin()->second;
  for (std::size_t part = 0; part < std::min(first.values.size(), first.names.size()); ++part) {
    const auto groups = alike(ranks, [&](const auto& one) { return one.values[part]; });
    if (groups.size() == 1) continue;
    const bool has_majority = 2 * groups[0].size() > ranks.size();
    std::vector<int> odd;
    for (const auto& [rank, report] : ranks) {
      if (!has_majority || !std::ranges::binary_search(groups[0], rank)) odd.push_back(rank);
    }
    const auto other_rate = std::ranges::find_if(
        ranks, [&](const auto& one) { return one.second.rates != first.rates; });
    const std::string advice =
        other_rate == ranks.end()
            ? first.advice
            : strf(
                  "The learning rate is {} on rank {} and {} on rank {}. Step the scheduler on "
                  "every rank, and with the same metric",
                  first.rates, first.rank, other_rate->second.rates, other_rate->first);
    pending_[first.kind] = {
        {first.kind, first.step, odd,
         strf("{} {}. {}", first.names[part],
              has_majority ? strf("on {} is not that of the other ranks", describe_ranks(odd))
                           : "differs between the ranks",
              advice)},
        Time()};
    return;
  }
}

void Checks::compare_inputs(const ByRank& ranks) {
  const RankFingerprints& first = ranks.begin()->second;
  if (first.values.empty()) return;
  const std::vector<int> same = alike(ranks, [](const auto& one) { return one.values[0]; })[0];
  if (same.size() > 1)
    pending_[first.kind] = {{first.kind, first.step, same, first.advice}, Time()};
}

std::vector<CheckFinding> Checks::take_due(Time now) {
  std::vector<CheckFinding> due;
  std::erase_if(pending_, [&](const auto& one) {
    const bool is_due = one.second.due != kNever && one.second.due <= now;
    if (is_due) due.push_back(one.second.finding);
    return is_due;
  });
  found_.insert(found_.end(), due.begin(), due.end());
  return due;
}

Time Checks::deadline() const {
  Time next = kNever;
  for (const auto& [kind, pending] : pending_) next = std::min(next, pending.due);
  return next;
}

}  // namespace dtrain::launch
