#include "launcher/supervisor/collectives.h"

#include <algorithm>
#include <map>
#include <numeric>
#include <set>

#include "dtrain/text.h"

namespace dtrain::launch {
namespace {

using Call = CollectiveLog::Call;

/// Some releases of PyTorch give sibling groups one name.
struct GroupKey {
  std::string name;
  std::string backend;
  std::vector<int> members;

  auto operator<=>(const GroupKey&) const = default;
};

std::string describe_size(const Call& call) {
  if (call.elements < 0) return "a smaller tensor";
  static const std::map<std::string, std::string> kNouns{
      {"Float", "float"}, {"Double", "double"},   {"Half", "float16 value"},
      {"Byte", "byte"},   {"Int", "int32 value"}, {"Long", "int64 value"},
      {"", "element"}};
  const auto noun = kNouns.find(call.element_type);
  return count_of(call.elements, noun != kNouns.end()
                                     ? noun->second
                                     : printable(to_lower(call.element_type)) + " value");
}

// The root of a gather or a scatter has other tensors than the rest, and NCCL's all_gather may too.
bool takes_equal_tensors(const std::string& name, const std::string& backend) {
  return name == "all_reduce" || name == "broadcast" || name == "reduce" ||
         name.ends_with("_tensor") || (name == "all_gather" && backend == "gloo");
}

class Comparison {
 public:
  explicit Comparison(const History& history) : history_(history) {
    for (int rank = 0; rank < std::ssize(history); ++rank) {
      const auto& log = logs_.emplace_back(log_of(at(history, rank)));
      if (!log) continue;
      for (const CollectiveLog::Group& logged : log->groups) {
        Group& group = groups_[{logged.name, logged.backend, logged.members}];
        group.members = logged.members;
        group.calls[rank] = logged.calls;
      }
    }
    for (auto& [key, group] : groups_) {
      std::erase_if(group.members,
                    [&](int rank) { return rank < 0 || rank >= std::ssize(history); });
      std::ranges::sort(group.members);
      if (!group.members.empty() || key.name != "0") continue;
      group.members.resize(history.size());
      std::iota(group.members.begin(), group.members.end(), 0);
    }
  }

  std::optional<Divergence> conclude() const {
    for (const auto& [key, group] : groups_) {
      if (auto mismatch = find_mismatch(key, group)) return mismatch;
    }
    if (auto cycle = find_cycle()) return cycle;
    std::vector<Absence> absences;
    for (const auto& [key, group] : groups_) {
      if (auto absence = find_absence(key, group)) absences.push_back(*absence);
    }
    if (absences.empty()) return std::nullopt;
    return std::ranges::min(absences, {},
                            [](const Absence& one) {
                              return std::pair(one.nearness, one.divergence.ranks.size());
                            })
        .divergence;
  }

 private:
  struct Group {
    std::vector<int> members;
    std::map<int, std::vector<Call>> calls;  // by rank

    std::int64_t entered_by(int rank) const {
      return calls.contains(rank) && !calls.at(rank).empty() ? calls.at(rank).back().number : 0;
    }
  };

  /// A rank that is missed in one group may only be waiting in another.
  enum class Nearness { kNoneIsHeldUp, kSomeAreHeldUp, kDeadlock };

  struct Absence {
    Divergence divergence;
    Nearness nearness = Nearness::kNoneIsHeldUp;
  };

  const std::optional<CollectiveLog>& log(int rank) const {
    return logs_.at(static_cast<std::size_t>(rank));
  }

  std::optional<int> awaited_peer(int rank) const {
    const auto exchange = log(rank) ? log(rank).value_or(CollectiveLog{}).exchange : std::nullopt;
    const bool is_known = exchange && exchange->peer >= 0 && exchange->peer < std::ssize(logs_);
    return is_known ? std::optional(exchange->peer) : std::nullopt;
  }

  std::string describe_exchange(int rank) const {
    const auto [name, peer] = log(rank).value().exchange.value();
    return strf("rank {} waits to {} rank {}", rank, name == "send" ? "send to" : "receive from",
                peer);
  }

  /// Ranks that each wait for the next in a send or recv.
  std::optional<Divergence> find_cycle() const {
    constexpr std::size_t kMostTold = 8;
    std::set<int> visited;
    for (int start = 0; start < std::ssize(logs_); ++start) {
      std::vector<int> path;
      std::optional<int> next = start;
      for (; next && visited.insert(*next).second; next = awaited_peer(*next))
        path.push_back(*next);
      path.erase(path.begin(), next ? std::ranges::find(path, *next) : path.end());
      // A send and the recv that takes it are only slow.
      const auto name_of = [&](int rank) { return log(rank).value().exchange.value().name; };
      if (path.empty() || (path.size() == 2 && name_of(path[0]) != name_of(path[1]))) continue;
      std::vector<std::string> waits;
      for (std::size_t at = 0; at < std::min(path.size(), kMostTold); ++at)
        waits.push_back(describe_exchange(path[at]));
      std::ranges::sort(path);
      return Divergence{path, /*is_mismatch=*/false,
                        strf("{} are in a deadlock: {}. Let one of them take its turns the other "
                             "way round, or use batch_isend_irecv",
                             describe_ranks(path), join(waits, ", "))};
    }
    return std::nullopt;
  }

  std::string place(const GroupKey& key, const Group& group) const {
    if (group.members.size() == history_.size()) return "";
    return group.members.empty() ? " in group " + printable(key.name)
                                 : " in the group of " + describe_ranks(group.members);
  }

  static std::map<std::int64_t, std::map<int, Call>> by_number(const Group& group) {
    std::map<std::int64_t, std::map<int, Call>> calls;
    for (const auto& [rank, own] : group.calls) {
      for (const Call& call : own) calls[call.number][rank] = call;
    }
    return calls;
  }

  // Gloo aborts a rank that is sent more than it expects, which leaves no record but that message.
  void add_overrun_ranks(const Group& group, std::map<int, Call>& calls) const {
    const auto [least, most] =
        std::ranges::minmax_element(calls, {}, [](const auto& one) { return one.second.elements; });
    Call smaller = least->second;
    if (least->second.elements == most->second.elements) smaller.elements = -1;
    for (const int rank : group.members) {
      const auto& diagnosis = at(history_, rank).diagnosis;
      if (diagnosis && diagnosis->was_overrun && !log(rank)) calls.emplace(rank, smaller);
    }
  }

  std::optional<Divergence> find_mismatch(const GroupKey& key, const Group& group) const {
    for (auto [number, calls] : by_number(group)) {
      if (std::ranges::any_of(calls, [](const auto& one) { return !one.second.is_done; }))
        add_overrun_ranks(group, calls);
      std::map<std::string, std::vector<int>> by_name;
      std::map<std::string, std::vector<int>> by_size;
      for (const auto& [rank, call] : calls) {
        by_name[printable(call.name)].push_back(rank);
        // A record that was made from an error message knows no type.
        if (!call.element_type.empty()) by_size[describe_size(call)].push_back(rank);
      }
      const std::string when = strf(", as collective {}{}", number, place(key, group));
      if (by_name.size() > 1) return odd_ones_out(by_name, "", "", when);
      const std::string& name = by_name.begin()->first;
      if (by_size.size() > 1 && takes_equal_tensors(name, key.backend))
        return odd_ones_out(by_size, name + " with ", "it with ", when);
    }
    return std::nullopt;
  }

  /// The fewest are taken to be wrong, and of as many, those that rank 0 is not among.
  static Divergence odd_ones_out(const std::map<std::string, std::vector<int>>& variants,
                                 const std::string& odd_prefix, const std::string& usual_prefix,
                                 const std::string& when) {
    const auto [odd, usual] = std::ranges::minmax_element(
        variants, {}, [](const auto& one) { return std::pair(one.second.size(), -one.second[0]); });
    const bool are_all_others = variants.size() == 2 && usual->second.size() > 1;
    return {odd->second, /*is_mismatch=*/true,
            strf("{} called {}{} where {} called {}{}{}", describe_ranks(odd->second), odd_prefix,
                 odd->first, are_all_others ? "the others" : describe_ranks(usual->second),
                 usual_prefix, usual->first, when)};
  }

  std::optional<Absence> find_absence(const GroupKey& key, const Group& group) const {
    for (const auto& [number, calls] : by_number(group)) {
      const auto waiter =
          std::ranges::find_if(calls, [](const auto& one) { return !one.second.is_done; });
      if (waiter == calls.end()) continue;
      std::vector<int> absent = find_absent(group, number);
      if (absent.empty()) continue;
      std::vector<int> present;
      for (const auto& [rank, call] : calls) present.push_back(rank);
      const auto is_making_group = [this](int rank) {
        return log(rank).value_or(CollectiveLog{}).is_making_group;
      };
      if (std::ranges::all_of(absent, is_making_group)) {
        return Absence{
            odd_ones_out({{"new_group", absent}, {printable(waiter->second.name), present}}, "", "",
                         place(key, group))};
      }
      const auto is_held_up = [&](int rank) {
        return is_making_group(rank) || awaited_call(log(rank)) || awaited_peer(rank);
      };
      Nearness nearness = Nearness::kDeadlock;
      if (!std::ranges::all_of(absent, is_held_up))
        nearness = std::erase_if(absent, is_held_up) > 0 ? Nearness::kSomeAreHeldUp
                                                         : Nearness::kNoneIsHeldUp;
      std::string story = strf("{} never entered {}{} that {} {} in", describe_ranks(absent),
                               describe(waiter->second), place(key, group), describe_ranks(present),
                               present.size() == 1 ? "waits" : "wait");
      if (const auto elsewhere = awaited_call(log(absent[0])))
        story += strf(", and waits in {} of another group", describe(*elsewhere));
      if (awaited_peer(absent[0])) story += "; " + describe_exchange(absent[0]);
      return Absence{{absent, /*is_mismatch=*/false, story}, nearness};
    }
    return std::nullopt;
  }

  /// Of a rank without a log nothing is known, unless it has run to its end.
  std::vector<int> find_absent(const Group& group, std::int64_t number) const {
    std::vector<int> absent;
    for (const int rank : group.members) {
      const RankHistory& one = at(history_, rank);
      const bool has_finished = !one.outlived_the_trouble() && !one.diagnosis;
      if (log(rank) ? group.entered_by(rank) < number : has_finished) absent.push_back(rank);
    }
    return absent;
  }

  const History& history_;
  std::vector<std::optional<CollectiveLog>> logs_;
  std::map<GroupKey, Group> groups_;
};

}  // namespace

std::optional<CollectiveLog> log_of(const RankHistory& rank) {
  if (rank.outlived_the_trouble() && rank.progress && !rank.progress->stacks.empty())
    return rank.progress->collectives;
  if (!rank.end || !rank.diagnosis || rank.diagnosis->kind != FailureKind::kLostPeer)
    return std::nullopt;
  std::optional<CollectiveLog> log = rank.diagnosis->collectives;
  if (!log || log->is_making_group || log->exchange) return log;
  Call* latest = nullptr;
  for (CollectiveLog::Group& group : log->groups) {
    for (Call& call : group.calls) {
      if (latest == nullptr || call.entered_at >= latest->entered_at) latest = &call;
    }
  }
  if (latest != nullptr) latest->is_done = false;
  return log;
}

std::optional<Call> awaited_call(const std::optional<CollectiveLog>& log) {
  if (!log) return std::nullopt;
  std::optional<Call> first;
  for (const CollectiveLog::Group& group : log->groups) {
    for (const Call& call : group.calls) {
      if (!call.is_done && (!first || call.entered_at < first->entered_at)) first = call;
    }
  }
  return first;
}

std::string describe(const Call& call) {
  const bool has_size = call.elements > 0 && call.name != "barrier";
  return strf("{} {}{}", printable(call.name), call.number,
              has_size ? strf(" ({})", describe_size(call)) : "");
}

std::optional<Divergence> find_divergence(const History& history) {
  return Comparison(history).conclude();
}

std::vector<int> find_latecomers(const std::vector<RankProgress>& ranks) {
  constexpr double kLateShare = 0.3;
  constexpr int kFewestCalls = 4;
  struct Arrivals {
    std::size_t expected = 0;
    std::map<std::int64_t, std::set<std::pair<double, int>>> by_number;
  };
  std::map<GroupKey, Arrivals> groups;
  for (const RankProgress& rank : ranks) {
    if (!rank.collectives) continue;
    for (const CollectiveLog::Group& logged : rank.collectives->groups) {
      Arrivals& group = groups[{logged.name, logged.backend, logged.members}];
      group.expected = logged.members.empty() ? ranks.size() : logged.members.size();
      for (const Call& call : logged.calls)
        group.by_number[call.number].emplace(call.entered_at, rank.rank);
    }
  }
  std::set<int> late;
  for (const auto& [key, group] : groups) {
    std::map<int, double> seconds_awaited;
    std::vector<double> completions;
    for (const auto& [number, arrivals] : group.by_number) {
      if (arrivals.size() != group.expected || arrivals.size() < 2) continue;
      const auto [last, rank] = *arrivals.rbegin();
      if (!completions.empty())
        seconds_awaited[rank] +=
            last - std::max(std::next(arrivals.rbegin())->first, completions.back());
      completions.push_back(last);
    }
    if (std::ssize(completions) < kFewestCalls) continue;
    for (const auto& [rank, seconds] : seconds_awaited) {
      if (seconds > kLateShare * (completions.back() - completions.front())) late.insert(rank);
    }
  }
  return {late.begin(), late.end()};
}

}  // namespace dtrain::launch
