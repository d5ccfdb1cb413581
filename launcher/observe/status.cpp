#include "launcher/observe/status.h"

#include <algorithm>

#include <nlohmann/json.hpp>

#include "dtrain/json.h"
#include "dtrain/terminal.h"
#include "dtrain/text.h"
#include "runtime/progress.h"

namespace dtrain::launch {
namespace {

/// How one rank moved between two surveys.
struct Movement {
  const RankProgress* now = nullptr;
  const RankProgress* before = nullptr;

  bool is_known() const {
    return before != nullptr && before->phases_entered > 0 && now->taken_at > before->taken_at;
  }
  double seconds() const { return now->taken_at - before->taken_at; }
  double share_on_its_own() const {
    return (now->seconds_on_its_own - before->seconds_on_its_own) / seconds();
  }
  bool stood_still() const { return now->phases_entered == before->phases_entered; }
};

using Movements = std::map<std::int64_t, Movement>;

Movements compare(const Survey& before, const Survey& now) {
  Movements movements;
  for (const RankProgress& rank : now.ranks) movements[rank.rank].now = &rank;
  for (const RankProgress& rank : before.ranks) {
    if (before.attempt == now.attempt && movements.contains(rank.rank))
      movements[rank.rank].before = &rank;
  }
  return movements;
}

std::vector<std::int64_t> find_stragglers(Movements movements) {
  std::erase_if(movements, [](const auto& entry) { return !entry.second.is_known(); });
  if (movements.size() < 2) return {};
  std::vector<double> shares;
  std::int64_t furthest = 0;
  bool all_stood_still = true;
  for (const auto& [rank, movement] : movements) {
    shares.push_back(movement.share_on_its_own());
    furthest = std::max(furthest, movement.now->phases_entered);
    all_stood_still = all_stood_still && movement.stood_still();
  }
  std::ranges::sort(shares);
  const double usual = shares[(shares.size() - 1) / 2];
  std::vector<std::int64_t> stragglers;
  for (const auto& [rank, movement] : movements) {
    const bool is_slow = movement.share_on_its_own() > std::max(1.5 * usual, usual + 0.15);
    if (all_stood_still ? movement.now->phases_entered < furthest : is_slow)
      stragglers.push_back(rank);
  }
  return stragglers;
}

void describe_living(RankStatus& rank, const Movement& movement) {
  rank.memory_bytes = movement.now->memory_bytes;
  if (movement.now->phases_entered == 0) return;
  rank.activity = describe(movement.now->phase);
  rank.step = movement.now->step;
  if (movement.is_known() && movement.now->step >= movement.before->step)
    rank.steps_per_second =
        static_cast<double>(movement.now->step - movement.before->step) / movement.seconds();
}

template <class Value>
Json or_null(const std::optional<Value>& value) {
  return value ? Json(*value) : Json();
}

Colour colour_of(const std::string& state) {
  if (state == "running" || state == "succeeded") return Colour::kGood;
  return state == "stopped" ? Colour::kWarning : Colour::kBad;
}

}  // namespace

RunStatus assess(const RunHistory& history, const Survey& before,
                 const std::optional<Survey>& now) {
  RunStatus status{.run = history.name,
                   .state = history.state,
                   .attempt = history.attempts.empty() ? 0 : history.attempts.back().number,
                   .restarts = history.restarts,
                   .root_cause = history.root_cause};
  const Movements movements =
      now && now->attempt == status.attempt ? compare(before, *now) : Movements{};
  const std::vector<std::int64_t> stragglers = find_stragglers(movements);
  for (const auto& [number, known] : history.ranks) {
    RankStatus& rank =
        status.ranks.emplace_back(RankStatus{number, known.host, known.pid, "running"});
    rank.restarts = std::max(known.starts - 1, 0);
    if (known.exit_code || history.state != "running") {
      rank.state = known.exit_code ? "exited" : "gone";
      if (known.exit_code) rank.activity = strf("with status {}", *known.exit_code);
      continue;
    }
    if (movements.contains(number)) describe_living(rank, movements.at(number));
    if (known.is_paused) rank.state = "paused";
    if (!movements.empty() && !movements.contains(number)) rank.state = "silent";
    rank.is_straggler = rank.state != "running" || std::ranges::binary_search(stragglers, number);
  }
  return status;
}

std::string to_table(const RunStatus& status, bool in_colour) {
  std::string text = strf("{}: {}, attempt {}, {}\n", status.run,
                          painted(status.state, colour_of(status.state), in_colour), status.attempt,
                          count_of(status.restarts, "restart"));
  if (!status.root_cause.empty()) text += strf("root cause: {}\n", printable(status.root_cause));
  std::size_t host_width = 4;
  for (const RankStatus& rank : status.ranks)
    host_width = std::max(host_width, printable(rank.host).size());
  const auto row = [&](const auto& rank, const std::string& host, const auto&... cells) {
    return strf("{:>4}  {:<{}}  {:>7}  {:>7}  {:>7}  {:>9}  {:>8}  {}", rank, host, host_width,
                cells...);
  };
  if (!status.ranks.empty())
    text += row("RANK", "HOST", "PID", "STEP", "STEPS/S", "MEMORY", "RESTARTS", "STATE") + '\n';
  for (const RankStatus& rank : status.ranks) {
    text +=
        row(rank.rank, printable(rank.host), rank.pid, rank.step ? std::to_string(*rank.step) : "-",
            rank.steps_per_second ? strf("{:.1f}", *rank.steps_per_second) : "-",
            rank.memory_bytes ? strf("{} MiB", *rank.memory_bytes >> 20) : "-", rank.restarts,
            rank.activity.empty()
                ? rank.state
                : strf("{}{}{}", rank.state, rank.state == "exited" ? " " : ", ", rank.activity));
    text += rank.is_straggler ? "  " + painted("<- straggler", Colour::kWarning, in_colour) + '\n'
                              : "\n";
  }
  return text;
}

std::string to_json_line(const RunStatus& status) {
  Json ranks = Json::array();
  for (const RankStatus& rank : status.ranks) {
    ranks.push_back({{"rank", rank.rank},
                     {"host", rank.host},
                     {"pid", rank.pid},
                     {"state", rank.state},
                     {"activity", rank.activity},
                     {"step", or_null(rank.step)},
                     {"steps_per_second", or_null(rank.steps_per_second)},
                     {"memory_bytes", or_null(rank.memory_bytes)},
                     {"restarts", rank.restarts},
                     {"straggler", rank.is_straggler}});
  }
  return to_text({{"run", status.run},
                  {"state", status.state},
                  {"attempt", status.attempt},
                  {"restarts", status.restarts},
                  {"root_cause", status.root_cause.empty() ? Json() : Json(status.root_cause)},
                  {"ranks", ranks}}) +
         '\n';
}

}  // namespace dtrain::launch
