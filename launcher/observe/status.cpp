#include "launcher/observe/status.h"

#include <algorithm>
#include <cmath>

#include "dtrain/clock.h"
#include "dtrain/text.h"
#include "launcher/observe/table.h"
#include "launcher/supervisor/collectives.h"
#include "runtime/ipc/fields.h"
#include "runtime/rank/progress.h"

namespace dtrain::launch {
namespace {

/// How one rank moved between two surveys.
struct Movement {
  const RankProgress* now = nullptr;
  const RankProgress* before = nullptr;

  bool is_known() const { return before != nullptr && now->taken_at > before->taken_at; }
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
  std::erase_if(movements, [](const auto& entry) {
    return !entry.second.is_known() || entry.second.before->phases_entered == 0;
  });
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

/// The collective that a rank has been in at both looks.
std::optional<CollectiveLog::Call> stands_in(const Movement& movement) {
  const auto call = awaited_call(movement.now->collectives);
  const auto earlier =
      movement.is_known() ? awaited_call(movement.before->collectives) : std::nullopt;
  return call && earlier && call->entered_at == earlier->entered_at ? call : std::nullopt;
}

/// Among Python ranks: those that stay away while others stand in a collective, or always come
/// last.
std::vector<std::int64_t> find_python_stragglers(const Movements& movements, const Survey& now) {
  std::vector<std::int64_t> stragglers;
  if (std::ranges::none_of(movements,
                           [](const auto& one) { return stands_in(one.second).has_value(); })) {
    std::ranges::copy(find_latecomers(now.ranks), std::back_inserter(stragglers));
    return stragglers;
  }
  for (const auto& [rank, movement] : movements) {
    if (movement.now->is_training && !awaited_call(movement.now->collectives))
      stragglers.push_back(rank);
  }
  return stragglers;
}

std::string describe_activity(const Movement& movement) {
  if (movement.now->is_attended) return "at a prompt or in a debugger";
  if (movement.now->phases_entered > 0) return describe(movement.now->phase);
  const auto call = stands_in(movement);
  return call ? "waiting in " + describe(*call) : "";
}

void describe_living(RankStatus& rank, const Movement& movement) {
  rank.memory_bytes = movement.now->memory_bytes;
  rank.gpu = movement.now->gpu;
  rank.data_wait = movement.now->data_wait;
  rank.standby_bytes = movement.now->standby_bytes;
  rank.activity = describe_activity(movement);
  if (movement.now->phases_entered == 0 && movement.now->step == 0) return;
  rank.step = movement.now->step;
  rank.steps_per_second = movement.now->steps_per_second;
  if (movement.is_known() && movement.before->step > 0 &&
      movement.now->step >= movement.before->step + (rank.steps_per_second ? 5 : 0))
    rank.steps_per_second =
        static_cast<double>(movement.now->step - movement.before->step) / movement.seconds();
}

std::string in_mebibytes(std::optional<std::int64_t> bytes) {
  return bytes ? strf("{} MiB", *bytes >> 20) : "-";
}

std::optional<std::int64_t> gpu_memory_of(const RankStatus& rank) {
  return rank.gpu ? std::optional(rank.gpu->memory_bytes) : std::nullopt;
}

std::optional<double> gpu_use_of(const RankStatus& rank) {
  return rank.gpu ? rank.gpu->busy_percent : std::nullopt;
}

std::string describe_metrics(const RunStatus& status) {
  std::string text;
  for (const auto& [split, latest] : status.metrics) {
    text += strf("{} at step {}:", printable(split), latest.step);
    for (const auto& [name, value] : latest.values)
      text += strf("  {} {:.5g}", printable(name), value);
    text += '\n';
  }
  return text;
}

double age_of(const Save& save) { return std::max(epoch_seconds() - save.time, 0.0); }

std::string describe_mirror(const MirrorState& mirror) {
  const std::string latest = mirror.saves.empty()
                                 ? "no checkpoint yet"
                                 : strf("step {}, {} old", mirror.saves.back().step,
                                        format_seconds(std::round(age_of(mirror.saves.back()))));
  return strf("mirror {}: {}{}\n", printable(mirror.url), latest,
              !mirror.is_failing ? "" : "; it cannot be written just now");
}

Json to_json(const MirrorState& mirror) {
  const bool has_any = !mirror.saves.empty();
  return {{"url", mirror.url},
          {"step", has_any ? Json(mirror.saves.back().step) : Json()},
          {"age_seconds", has_any ? Json(age_of(mirror.saves.back())) : Json()},
          {"is_failing", mirror.is_failing}};
}

Colour colour_of(const std::string& state) {
  if (state == "running" || state == "succeeded") return Colour::kGood;
  return state == "stopped" || state == "ended" ? Colour::kWarning : Colour::kBad;
}

std::string describe_run(const RunStatus& status, bool in_colour) {
  std::string text = strf("{}: {}, attempt {}, {}\n", status.run,
                          painted(status.state, colour_of(status.state), in_colour), status.attempt,
                          count_of(status.restarts, "restart"));
  if (!status.root_cause.empty()) text += strf("root cause: {}\n", printable(status.root_cause));
  if (!status.warning.empty()) text += printable(status.warning) + '\n';
  for (const LostSave& lost : status.lost_saves)
    text += strf("lost save: {}\n", printable(lost.detail));
  for (const CheckFinding& finding : status.findings) text += strf("found {}\n", describe(finding));
  if (!status.stall.empty()) text += strf("stalled: {}\n", printable(status.stall));
  if (status.copy) {
    text += strf("copy on other nodes: step {}, {:.1f} s old\n", status.copy->step,
                 status.copy->age_seconds);
  }
  if (status.mirror) text += describe_mirror(*status.mirror);
  return text;
}

}  // namespace

RunStatus assess(const RunHistory& history, const Survey& before,
                 const std::optional<Survey>& now) {
  RunStatus status{.run = history.name,
                   .state = history.state,
                   .attempt = history.attempts.empty() ? 0 : history.attempts.back().number,
                   .restarts = history.restarts,
                   .root_cause = history.root_cause,
                   .warning = history.warning,
                   .lost_saves = history.lost_saves,
                   .findings = history.findings,
                   .mirror = history.mirror,
                   .metrics = history.latest};
  const Movements movements =
      now && now->attempt == status.attempt ? compare(before, *now) : Movements{};
  std::vector<std::int64_t> stragglers = find_stragglers(movements);
  if (now && !movements.empty()) {
    status.stall = now->stall;
    status.copy = now->copy;
    if (stragglers.empty()) stragglers = find_python_stragglers(movements, *now);
  }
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
  // Some columns are there only if a rank has a figure for them.
  const auto if_any = [&](const char* heading, auto figure) {
    const auto has_it = [&](const RankStatus& rank) { return (rank.*figure).has_value(); };
    return std::ranges::any_of(status.ranks, has_it) ? heading : "";
  };
  Table rows{{"RANK", "HOST", "PID", "STEP", "STEPS/S", "MEMORY",
              if_any("DATA WAIT", &RankStatus::data_wait), if_any("GPU MEMORY", &RankStatus::gpu),
              if_any("GPU USE", &RankStatus::gpu), if_any("STANDBY", &RankStatus::standby_bytes),
              "RESTARTS", "STATE"}};
  for (const RankStatus& rank : status.ranks) {
    std::string state = rank.state;
    if (!rank.activity.empty()) state += (rank.state == "exited" ? " " : ", ") + rank.activity;
    if (rank.is_straggler) state += "  " + painted("<- straggler", Colour::kWarning, in_colour);
    const std::optional<double> gpu_use = gpu_use_of(rank);
    rows.push_back({std::to_string(rank.rank), printable(rank.host), std::to_string(rank.pid),
                    rank.step ? std::to_string(*rank.step) : "-",
                    rank.steps_per_second ? strf("{:.1f}", *rank.steps_per_second) : "-",
                    in_mebibytes(rank.memory_bytes),
                    rank.data_wait ? strf("{:.0f}%", 100 * *rank.data_wait) : "-",
                    in_mebibytes(gpu_memory_of(rank)), gpu_use ? strf("{:.0f}%", *gpu_use) : "-",
                    in_mebibytes(rank.standby_bytes), std::to_string(rank.restarts), state});
  }
  return describe_run(status, in_colour) + (rows.size() > 1 ? aligned(rows, "><>>>>>>>>>") : "") +
         describe_metrics(status);
}

std::string to_json_line(const RunStatus& status) {
  Json ranks = Json::array();
  for (const RankStatus& rank : status.ranks) {
    ranks.push_back({{"rank", rank.rank},
                     {"host", rank.host},
                     {"pid", rank.pid},
                     {"state", rank.state},
                     {"activity", rank.activity},
                     {"step", json_of(rank.step)},
                     {"steps_per_second", json_of(rank.steps_per_second)},
                     {"memory_bytes", json_of(rank.memory_bytes)},
                     {"data_wait", json_of(rank.data_wait)},
                     {"restarts", rank.restarts},
                     {"straggler", rank.is_straggler},
                     {"gpu_memory_bytes", json_of(gpu_memory_of(rank))},
                     {"gpu_utilization", json_of(gpu_use_of(rank))},
                     {"standby_memory_bytes", json_of(rank.standby_bytes)}});
  }
  Json metrics = Json::object();
  for (const auto& [split, latest] : status.metrics) {
    metrics[split] = {{"step", latest.step}};
    metrics[split].update(latest.values);
  }
  return to_text({{"run", status.run},
                  {"state", status.state},
                  {"attempt", status.attempt},
                  {"restarts", status.restarts},
                  {"root_cause", status.root_cause.empty() ? Json() : Json(status.root_cause)},
                  {"warning", status.warning.empty() ? Json() : Json(status.warning)},
                  {"lost_saves", json_of(status.lost_saves)},
                  {"findings", json_of(status.findings)},
                  {"stall", status.stall.empty() ? Json() : Json(status.stall)},
                  {"copy", json_of(status.copy)},
                  {"mirror", status.mirror ? to_json(*status.mirror) : Json()},
                  {"ranks", ranks},
                  {"metrics", metrics}}) +
         '\n';
}

}  // namespace dtrain::launch
