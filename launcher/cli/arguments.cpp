#include "launcher/cli/arguments.h"

#include <algorithm>
#include <optional>

#include "dtrain/error.h"
#include "dtrain/text.h"
#include "launcher/cli/foreign_flags.h"

namespace dtrain::launch {
namespace {

[[noreturn]] void refuse_unknown(const std::string& typed, const std::vector<Option>& flags) {
  std::vector<std::string> names;
  std::ranges::transform(flags, std::back_inserter(names),
                         [](const Option& flag) { return "--" + flag.name; });
  throw InputError(strf("unknown option {}; the nearest is {} (see dtrain launch --help)",
                        in_quotes(typed), nearest(replace_all(typed, "_", "-"), names)));
}

Option find_long(const std::string& typed, const std::vector<Option>& flags) {
  const std::string name = replace_all(typed.substr(2), "_", "-");
  std::vector<std::string> candidates;
  const Option* found = nullptr;
  for (const Option& flag : flags) {
    if (flag.name == name) return flag;
    if (!flag.name.starts_with(name)) continue;
    candidates.push_back("--" + flag.name);
    found = &flag;
  }
  if (found == nullptr) refuse_unknown(typed, flags);
  if (candidates.size() > 1) {
    throw InputError(strf("the option {} is ambiguous: it could be {}", in_quotes(typed),
                          join(candidates, " or ")));
  }
  return *found;
}

/// The flag that `word` names, and the value that is attached to it, if any.
std::pair<Option, std::optional<std::string>> read_flag(const std::string& typed,
                                                        const std::vector<Option>& flags) {
  const std::string word = translate_foreign_flag(typed);
  if (word.starts_with("--")) {
    const std::size_t equals = word.find('=');
    const Option flag = find_long(word.substr(0, equals), flags);
    return {flag,
            equals == std::string::npos ? std::nullopt : std::optional(word.substr(equals + 1))};
  }
  const auto flag = std::ranges::find(flags, word[1], &Option::letter);
  if (flag == flags.end() || (word.size() > 2 && !flag->takes_value())) refuse_unknown(word, flags);
  return {*flag,
          word.size() == 2 ? std::nullopt : std::optional(word.substr(word[2] == '=' ? 3 : 2))};
}

}  // namespace

bool names_a_config(const std::string& target) {
  const std::string lower = to_lower(target);
  return lower.ends_with(".yaml") || lower.ends_with(".yml");
}

std::vector<std::string> spell_out_resume(
    std::vector<std::string> arguments, const std::vector<Option>& flags,
    const std::function<bool(const std::string&)>& is_program) {
  bool is_after_config = false;
  for (auto word = arguments.begin(); word != arguments.end() && *word != "--"; ++word) {
    if (word->size() < 2 || !word->starts_with('-')) {
      is_after_config = is_after_config || names_a_config(*word);
      if (is_after_config) continue;
      break;
    }
    const auto [flag, value] = read_flag(*word, flags);
    const auto next = std::next(word);
    if (flag.name == "resume" && value) {
      *word = "--run-dir=" + *value;
      arguments.insert(word, "--resume");
      break;
    }
    if (next == arguments.end()) break;
    if (flag.name == "resume") {
      if (!next->starts_with('-') && !names_a_config(*next) && !is_program(*next))
        *next = "--run-dir=" + *next;
      break;
    }
    if (flag.takes_value() && !value) ++word;
  }
  return arguments;
}

SplitArguments split_arguments(const std::vector<std::string>& arguments,
                               const std::vector<Option>& flags) {
  SplitArguments result;
  for (auto word = arguments.begin(); word != arguments.end(); ++word) {
    const bool is_flag = word->size() > 1 && word->starts_with('-');
    if (*word == "--" || (!is_flag && result.target.empty() && !names_a_config(*word))) {
      result.target.insert(result.target.end(), is_flag ? std::next(word) : word, arguments.end());
      break;
    }
    if (!is_flag) {
      result.target.push_back(*word);
      continue;
    }
    auto [flag, value] = read_flag(*word, flags);
    if (!flag.takes_value()) {
      result.options.push_back("--" + flag.name + (value ? "=" + *value : ""));
      continue;
    }
    if (!value && (std::next(word) == arguments.end() || std::next(word)->starts_with("--"))) {
      throw InputError(strf("--{} needs a value (see dtrain launch --help)", flag.name));
    }
    result.options.push_back("--" + flag.name);
    result.options.push_back(value ? *value : *++word);
  }
  return result;
}

}  // namespace dtrain::launch
