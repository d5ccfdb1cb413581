#include "launcher/observe/settings.h"

#include <algorithm>
#include <array>
#include <set>

#include "dtrain/config/document.h"
#include "dtrain/config/scalar.h"
#include "dtrain/text.h"
#include "launcher/observe/secrets.h"

namespace dtrain::launch {
namespace {

using config::Node;
using Values = RunSettings::Values;

// These say where a job ran rather than what it did, or may hold secrets of any form.
constexpr std::array kLeftOut{"env",         "command",     "run_dir",     "log_dir",
                              "working_dir", "resume",      "detach",      "dry_run",
                              "rdzv_id",     "master_addr", "master_port", "rdzv_endpoint",
                              "secret_file", "ssh_command", "on_event",    "health_check"};

void add_keys(const Node& node, const std::string& path, RunSettings& settings) {
  if (node.kind != Node::Kind::kMap) {
    const std::string value = node.kind == Node::Kind::kNull ? "not set" : in_one_line(node);
    const std::string masked = mask_secrets({value}, settings.secrets)[0];
    settings.keys.emplace_back(path, without_secrets(masked, settings.secrets));
    return;
  }
  for (const Node& item : node.items) {
    if (path != "launch" || std::ranges::count(kLeftOut, item.key) == 0)
      add_keys(item, path.empty() ? item.key : path + "." + item.key, settings);
  }
}

bool is_flag(const std::string& word) {
  return word.size() > 1 && word[0] == '-' && !config::parse_number(word);
}

bool is_assignment(const std::string& word) {
  const std::size_t sign = word.find('=');
  return sign > 0 && sign < word.find_first_of(" ?");
}

void add_value(Values& values, const std::string& name, const std::string& value) {
  const auto known = std::ranges::find(values, name, &Values::value_type::first);
  if (known == values.end()) {
    values.emplace_back(name, value);
  } else {
    known->second += " " + value;
  }
}

/// Reads a command as most parsers would: the words after a flag are its values.
Values arguments_of(const std::vector<std::string>& command) {
  Values values{{"program", command[0]}};
  std::string flag;
  int position = 0;
  for (auto word = command.begin() + 1; word != command.end(); ++word) {
    if (is_assignment(*word)) {
      const std::size_t sign = word->find('=');
      add_value(values, word->substr(0, sign), word->substr(sign + 1));
      flag.clear();
    } else if (is_flag(*word)) {
      flag = *word;
      if (word + 1 == command.end() || is_flag(word[1]) || is_assignment(word[1]))
        add_value(values, flag, "given");
    } else {
      add_value(values, flag.empty() ? strf("argument {}", ++position) : flag, *word);
    }
  }
  return values;
}

const Node& child(const Node& node, std::string_view name) {
  static const Node kAbsent;
  const Node* const found = node.find(name);
  return found == nullptr ? kAbsent : *found;
}

void read_command(const Node& launch, RunSettings& settings) {
  std::vector<std::string> words;
  std::ranges::transform(child(launch, "command").items, std::back_inserter(words), &Node::text);
  if (words.empty()) return;
  words = mask_secrets(std::move(words), settings.secrets);
  for (std::string& word : words) word = without_secrets(word, settings.secrets);
  settings.arguments = arguments_of(words);
  for (std::string& word : words) {
    const std::string unmasked = replace_all(word, kMask, "x");
    if (shell_quote(unmasked) != unmasked) word = shell_quote(word);
  }
  settings.command = (child(launch, "module").text == "true" ? "-m " : "") + join(words, " ");
}

void add_differences(const std::vector<RunSettings>& runs, Values RunSettings::* part,
                     std::vector<Difference>& differences) {
  std::set<std::string> seen;
  for (const RunSettings& owner : runs) {
    for (const auto& [name, own_value] : owner.*part) {
      if (!seen.insert(name).second) continue;
      Difference difference{name};
      bool differs = false;
      for (const RunSettings& run : runs) {
        const auto found = std::ranges::find(run.*part, name, &Values::value_type::first);
        const bool has_it = found != (run.*part).end();
        difference.values.push_back(has_it ? found->second : "");
        const bool lacks_argument = part == &RunSettings::arguments && !run.command.empty();
        differs = differs || (has_it ? found->second != own_value : lacks_argument);
      }
      if (differs) differences.push_back(std::move(difference));
    }
  }
}

}  // namespace

RunSettings parse_settings(const std::string& yaml) {
  Node root = config::parse_yaml(yaml).root;
  if (root.kind != Node::Kind::kMap) return {};
  const Node& launch = child(root, "launch");
  RunSettings settings{.name = child(root, "name").text, .log_dir = child(launch, "log_dir").text};
  for (const Node& variable : child(launch, "env").items)
    add_secrets({{variable.key, variable.text}}, Variables::kGiven, settings.secrets);
  read_command(launch, settings);
  // A command's name is only that of its program.
  if (!settings.command.empty()) {
    add_keys(launch, "launch", settings);
    return settings;
  }
  add_keys(root, "", settings);
  std::erase_if(root.items, [](const Node& section) { return section.key == "launch"; });
  settings.config = config::write_yaml(root);
  return settings;
}

std::vector<Difference> find_differences(const std::vector<RunSettings>& runs) {
  std::vector<Difference> differences;
  add_differences(runs, &RunSettings::arguments, differences);
  add_differences(runs, &RunSettings::keys, differences);
  return differences;
}

}  // namespace dtrain::launch
