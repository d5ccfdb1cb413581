#pragma once

#include <iomanip>
#include <sstream>

#include "dtrain/config/scalar.h"
#include "dtrain/overloaded.h"
#include "dtrain/signals.h"
#include "dtrain/text.h"
#include "launcher/clock.h"
#include "launcher/supervisor/messages.h"
#include "tests/support.h"

// Runs the failure stories in tests/scenarios/. In each, a line is an event for the core of one
// role, and the indented lines under it are what that core must then do. The wording of messages to
// the user is left free to change.
namespace dtrain::launch::scenario {

inline std::string name_of(Depth depth) {
  if (depth == Depth::kProgress) return "progress";
  return depth == Depth::kCollectives ? "collectives" : "stacks";
}

/// `verb key=value key="a value"`.
class Event {
 public:
  explicit Event(const std::string& line) {
    std::istringstream words(line);
    words >> verb;
    for (std::string key; std::getline(words >> std::ws, key, '=');)
      words >> std::quoted(fields_[key]);
  }

  std::string text(const std::string& key) const {
    return fields_.contains(key) ? fields_.at(key) : "";
  }
  double number(const std::string& key, double fallback) const {
    return config::parse_number(text(key)).value_or(fallback);
  }
  int integer(const std::string& key, int fallback = 0) const {
    return static_cast<int>(number(key, fallback));
  }
  int signal() const { return signal_number(text("signal")).value_or(0); }
  Depth depth() const {
    if (integer("stacks") == 1) return Depth::kStacks;
    return integer("collectives") == 1 ? Depth::kCollectives : Depth::kProgress;
  }

  std::string verb;

 private:
  std::map<std::string, std::string> fields_;
};

/// A core with a clock. The event `wait seconds=N` lets time pass, and `suspend seconds=N` does so
/// while the core gets no turn. Neither needs code of a story's.
class Story {
 public:
  virtual ~Story() = default;

  /// The lines that belong under `line`.
  std::string play(const std::string& line) {
    const Event event(line);
    if (event.verb == "suspend") {
      now += from_seconds(event.number("seconds", 0));
      return "";
    }
    if (event.verb != "wait") {
      tell(event);
      return transcript("");
    }
    std::string lines;
    const Time start = now;
    const Time end = start + from_seconds(event.number("seconds", 0));
    while (deadline() <= end) {
      now = std::max(now, deadline());
      tick();
      lines += transcript(strf("after {:g} s: ", to_seconds(now - start)));
    }
    now = end;
    return lines;
  }

 protected:
  virtual void tell(const Event& event) = 0;
  virtual Time deadline() const = 0;
  virtual void tick() = 0;
  /// Empty for an action that stories leave out.
  virtual std::vector<std::string> take_actions() = 0;

  Time now;

 private:
  std::string transcript(const std::string& when) {
    std::string lines;
    for (const std::string& action : take_actions()) {
      if (!action.empty()) lines += strf("  {}{}\n", when, action);
    }
    return lines;
  }
};

template <class Actions, class Describe>
std::vector<std::string> describe_each(const Actions& actions, const Describe& describe) {
  std::vector<std::string> lines;
  lines.reserve(actions.size());
  for (const auto& action : actions) lines.push_back(std::visit(describe, action));
  return lines;
}

template <class OneStory>
void expect_all_play_as_written(const std::string& role) {
  const auto files = read_directory(fs::path(DTRAIN_SOURCE_DIR) / "tests/scenarios" / role);
  EXPECT_FALSE(files.empty());
  for (const fs::path& file : files) {
    const std::string written = read_file(file);
    OneStory story;
    std::string played;
    for (const std::string& line : split(trim(written), '\n')) {
      if (line.starts_with("  ")) continue;
      played += line + '\n';
      if (!line.empty() && !line.starts_with('#')) played += story.play(line);
    }
    EXPECT_EQ(played, written) << file;
  }
}

}  // namespace dtrain::launch::scenario
