#include "launcher/observe/listing.h"

#include <algorithm>
#include <array>
#include <ctime>

#include "dtrain/text.h"
#include "launcher/observe/table.h"
#include "runtime/ipc/fields.h"

namespace dtrain::launch {
namespace {

/// The attempt that runs has lasted until now, however long ago its last event was.
double seconds_of(const RunHistory& run, double now) {
  const bool goes_on =
      run.state == "running" && !run.attempts.empty() && run.attempts.back().outcome.empty();
  return run.seconds() + (goes_on ? std::max(now - run.attempts.back().ended, 0.0) : 0);
}

std::string local_time(double epoch_seconds) {
  const auto time = static_cast<std::time_t>(std::clamp(epoch_seconds, 0.0, 1e11));
  std::tm local{};
  ::localtime_r(&time, &local);
  std::array<char, 32> text{};
  return {text.data(), std::strftime(text.data(), text.size(), "%Y-%m-%d %H:%M", &local)};
}

std::string painted_state(const std::string& state, bool in_colour) {
  if (state == "failed" || state == "died") return painted(state, Colour::kBad, in_colour);
  return painted(state, Colour::kGood, in_colour && state == "running");
}

std::vector<std::string> row_of(const RunHistory& run, double now, bool in_colour) {
  constexpr std::size_t kLongestCommand = 100;
  const std::string& command =
      run.settings.command.empty() ? run.settings.name : run.settings.command;
  const std::string_view shown = head_of(command, kLongestCommand);
  const bool has_started = !run.attempts.empty();
  return {run.name,
          painted_state(printable(run.state), in_colour),
          run.began ? local_time(*run.began) : "-",
          has_started ? format_seconds(seconds_of(run, now)) : "-",
          has_started ? std::to_string(run.attempts.back().world_size) : "-",
          run.last_step ? std::to_string(*run.last_step) : "-",
          std::to_string(run.restarts),
          command.empty() ? (run.settings.is_private ? "(private)" : "-")
                          : printable(shown) + (shown == command ? "" : "...")};
}

}  // namespace

std::string list_as_table(const std::vector<RunHistory>& runs, double now, bool in_colour) {
  Table rows{{"RUN", "STATE", "BEGAN", "TIME", "RANKS", "STEP", "RESTARTS", "COMMAND"}};
  for (const RunHistory& run : runs) rows.push_back(row_of(run, now, in_colour));
  return aligned(rows, "<<<>>>>");
}

std::string list_as_json_lines(const std::vector<RunHistory>& runs, double now) {
  const auto unless_empty = [](const std::string& text) {
    return text.empty() ? Json() : Json(text);
  };
  std::string text;
  for (const RunHistory& run : runs) {
    const bool has_started = !run.attempts.empty();
    text += to_text({{"run", run.name},
                     {"state", run.state},
                     {"began", json_of(run.began)},
                     {"seconds", has_started ? Json(seconds_of(run, now)) : Json()},
                     {"world_size", has_started ? Json(run.attempts.back().world_size) : Json()},
                     {"step", json_of(run.last_step)},
                     {"restarts", run.restarts},
                     {"name", unless_empty(run.settings.name)},
                     {"command", unless_empty(run.settings.command)}}) +
            '\n';
  }
  return text;
}

}  // namespace dtrain::launch
