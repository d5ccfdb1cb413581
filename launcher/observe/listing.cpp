#include "launcher/observe/listing.h"

#include <algorithm>
#include <array>
#include <ctime>

#include <nlohmann/json.hpp>

#include "dtrain/json.h"
#include "dtrain/terminal.h"
#include "dtrain/text.h"

namespace dtrain::launch {
namespace {

enum Column : std::size_t {
  kRun,
  kState,
  kBegan,
  kTime,
  kRanks,
  kStep,
  kRestarts,
  kCommand,
  kColumns
};
using Row = std::array<std::string, kColumns>;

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

Row row_of(const RunHistory& run, double now) {
  constexpr std::size_t kLongestCommand = 100;
  const std::string& command =
      run.settings.command.empty() ? run.settings.name : run.settings.command;
  const std::string_view shown = head_of(command, kLongestCommand);
  const bool has_started = !run.attempts.empty();
  return {run.name,
          printable(run.state),
          run.began ? local_time(*run.began) : "-",
          has_started ? format_seconds(seconds_of(run, now)) : "-",
          has_started ? std::to_string(run.attempts.back().world_size) : "-",
          run.last_step ? std::to_string(*run.last_step) : "-",
          std::to_string(run.restarts),
          command.empty() ? (run.settings.is_private ? "(private)" : "-")
                          : printable(shown) + (shown == command ? "" : "...")};
}

std::string painted_state(const std::string& state, bool in_colour) {
  if (state == "failed" || state == "died") return painted(state, Colour::kBad, in_colour);
  return painted(state, Colour::kGood, in_colour && state == "running");
}

}  // namespace

std::string list_as_table(const std::vector<RunHistory>& runs, double now, bool in_colour) {
  std::vector<Row> rows{{"RUN", "STATE", "BEGAN", "TIME", "RANKS", "STEP", "RESTARTS", "COMMAND"}};
  for (const RunHistory& run : runs) rows.push_back(row_of(run, now));
  std::array<std::size_t, kColumns> widths{};
  for (const Row& row : rows) {
    for (std::size_t column = 0; column < kColumns; ++column)
      widths[column] = std::max(widths[column], visible_width(row[column]));
  }
  std::string text;
  for (const Row& row : rows) {
    for (std::size_t column = 0; column < kCommand; ++column) {
      const std::string gap(widths[column] - visible_width(row[column]), ' ');
      const std::string cell =
          column == kState ? painted_state(row[column], in_colour) : row[column];
      text += (column < kTime ? cell + gap : gap + cell) + "  ";
    }
    text += row[kCommand] + '\n';
  }
  return text;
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
                     {"began", run.began ? Json(*run.began) : Json()},
                     {"seconds", has_started ? Json(seconds_of(run, now)) : Json()},
                     {"world_size", has_started ? Json(run.attempts.back().world_size) : Json()},
                     {"step", run.last_step ? Json(*run.last_step) : Json()},
                     {"restarts", run.restarts},
                     {"name", unless_empty(run.settings.name)},
                     {"command", unless_empty(run.settings.command)}}) +
            '\n';
  }
  return text;
}

}  // namespace dtrain::launch
