#pragma once

#include <cstdint>
#include <functional>
#include <limits>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "dtrain/config/document.h"
#include "dtrain/files.h"

namespace dtrain::config {

/// How one setting is read and written. Files, overrides, flags and variables all go through it.
struct Binding {
  enum class Shape { kScalar, kSwitch, kList, kMap };

  std::string type;  ///< What it takes, to complete "must be ...".
  Shape shape = Shape::kScalar;
  /// Stores a value, or throws InputError with a message that follows the setting's name.
  /// A relative path is relative to `base`.
  std::function<void(const Node& value, const fs::path& base)> assign;
  std::function<Node()> current;
  std::function<std::string()> json_schema;  ///< What it takes, for editors.
};

/// How a setting appears on the command line.
struct FlagForm {
  std::string group;        ///< Its heading in --help. Empty if it is no flag.
  std::string placeholder;  ///< Stands for its value. Empty for a switch.
  char letter = '\0';
};

/// One setting, bound to its place in a Config.
struct Field {
  std::string key;  ///< Dotted, as in `train.epochs`.
  Binding binding;
  std::string help;
  FlagForm flag;
};

struct IntegerRange {
  std::int64_t min = 0;
  std::int64_t max = std::numeric_limits<std::int32_t>::max();
};

struct NumberRange {
  double min = 0;
  double below = std::numeric_limits<double>::infinity();
  double at_most = std::numeric_limits<double>::infinity();
};

/// Throws InputError, as Binding::assign does, if it does not accept the text.
using Check = std::function<void(const std::string&)>;

/// Throws the InputError "must be <type>, not <value>".
[[noreturn]] void reject(const std::string& type, std::string_view value);

Binding boolean(bool& target);
Binding integer(std::int64_t& target, IntegerRange range);
Binding integer(std::optional<std::int64_t>& target, IntegerRange range);
/// A list of numbers, or of `choices`, may also be written as its only item.
Binding integers(std::vector<std::int64_t>& target, IntegerRange range);
Binding number(double& target, NumberRange range);
Binding number(std::optional<double>& target, NumberRange range);
Binding numbers(std::vector<double>& target, NumberRange range);
Binding text(std::string& target, const std::string& type = "text", const Check& check = {});
Binding texts(std::vector<std::string>& target, const Check& check = {});
/// A list, or one text with commas between the words. A doubled comma is part of a word.
Binding words(std::vector<std::string>& target, const Check& check = {});
Binding path(fs::path& target);
Binding variables(std::map<std::string, std::string>& target);

/// One of `names`, in any letter case. `set` gets its index; `get` returns that of the current one.
Binding choice(const std::vector<std::string>& names, const std::function<void(std::size_t)>& set,
               const std::function<std::size_t()>& get);

Binding choice(std::string& target, const std::vector<std::string>& names);
Binding choices(std::vector<std::string>& target, const std::vector<std::string>& names);

/// `names` lists the enumerators in order.
template <class Enum>
Binding choice(Enum& target, const std::vector<std::string>& names) {
  return choice(
      names, [&target](std::size_t index) { target = static_cast<Enum>(index); },
      [&target] { return static_cast<std::size_t>(target); });
}

}  // namespace dtrain::config
