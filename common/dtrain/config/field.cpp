#include "dtrain/config/field.h"

#include <algorithm>
#include <cmath>
#include <cstdlib>

#include "dtrain/config/json_fragments.h"
#include "dtrain/config/scalar.h"
#include "dtrain/error.h"
#include "dtrain/text.h"

namespace dtrain::config {
namespace {

using Kind = Node::Kind;
using Shape = Binding::Shape;
using Schema = decltype(Binding::json_schema);

template <class Values>
Schema schema_for(const Values& values) {
  return [values] { return schema_of(values); };
}

Schema either(const Schema& first, const Schema& second) {
  return [first, second] { return strf(R"({{"anyOf": [{}, {}]}})", first(), second()); };
}

[[noreturn]] void reject_node(const std::string& type, const Node& node) {
  if (node.kind == Kind::kScalar) reject(type, node.text);
  if (node.kind == Kind::kNull) throw InputError(strf("has no value; it must be {}", type));
  throw InputError(
      strf("must be {}, not a {}", type, node.kind == Kind::kList ? "list" : "mapping"));
}

const std::string& scalar_text(const Node& node, const std::string& type) {
  if (node.kind != Kind::kScalar || contains(node.text, std::string_view("\0", 1))) {
    reject_node(type, node);
  }
  return node.text;
}

std::string describe(IntegerRange range) {
  if (range.max >= IntegerRange{}.max) return strf("an integer, {} or more", range.min);
  return strf("an integer from {} to {}", range.min, range.max);
}

std::string describe(NumberRange range) {
  if (!std::isinf(range.at_most)) return strf("a number from {} to {}", range.min, range.at_most);
  if (range.min < 0) return "a number";
  if (range.min > 0 && range.min < 1e-20) return "a number above 0";
  if (std::isinf(range.below)) return strf("a number, {} or more", range.min);
  return strf("a number from {} to below {}", range.min, range.below);
}

std::int64_t read(const Node& node, IntegerRange range) {
  const auto value = parse_integer(scalar_text(node, describe(range)));
  if (!value || *value < range.min) reject_node(describe(range), node);
  if (*value > range.max) reject_node(strf("at most {}", range.max), node);
  return *value;
}

double read(const Node& node, NumberRange range) {
  const auto value = parse_number(scalar_text(node, describe(range)));
  if (!value || *value < range.min || *value >= range.below || *value > range.at_most)
    reject_node(describe(range), node);
  return *value;
}

std::size_t read_choice(const Node& node, const std::vector<std::string>& names) {
  const std::string type = "one of " + join(names, ", ");
  const std::string word = to_lower(trim(scalar_text(node, type)));
  const auto found = std::ranges::find(names, word);
  if (found != names.end()) return static_cast<std::size_t>(found - names.begin());
  const std::string guess = nearest(word, names);
  if (edit_distance(word, guess) > 2) reject_node(type, node);
  throw InputError(
      strf("must be {}, not {}; did you mean '{}'?", type, in_quotes(node.text), guess));
}

Node write(std::int64_t value) { return Node::scalar(std::to_string(value)); }
Node write(double value) { return Node::scalar(format_number(value)); }
Node write(const std::string& value) { return Node::string(value); }

template <class Value, class Range>
Binding required(Value& target, Range range) {
  return {describe(range), Shape::kScalar,
          [&target, range](const Node& node, const fs::path&) { target = read(node, range); },
          [&target] { return write(target); }, schema_for(range)};
}

template <class Value, class Range>
Binding nullable(std::optional<Value>& target, Range range) {
  return {describe(range) + ", or null", Shape::kScalar,
          [&target, range](const Node& node, const fs::path&) {
            target = node.kind == Kind::kNull ? std::nullopt : std::optional(read(node, range));
          },
          [&target] { return target ? write(*target) : Node{}; },
          either(schema_for(range), [] { return R"({"type": "null"})"; })};
}

template <class Value, class ReadItem>
Binding list(std::vector<Value>& target, const std::string& type, const Schema& item_schema,
             const ReadItem& read_item) {
  return {type, Shape::kList,
          [&target, type, read_item](const Node& node, const fs::path&) {
            if (node.kind != Kind::kList && node.kind != Kind::kNull) reject_node(type, node);
            target.clear();
            for (const Node& item : node.items) target.push_back(read_item(item));
          },
          [&target] {
            Node node{.kind = Kind::kList};
            for (const Value& item : target) node.items.push_back(write(item));
            return node;
          },
          [item_schema] {
            return strf(R"({{"type": ["array", "null"], "items": {}}})", item_schema());
          }};
}

template <class Value, class ReadItem>
Binding list_or_item(std::vector<Value>& target, const std::string& type, const Schema& item_schema,
                     const ReadItem& read_item) {
  Binding binding = list(target, type, item_schema, read_item);
  binding.assign = [assign = binding.assign](const Node& node, const fs::path& base) {
    assign(node.kind == Kind::kScalar ? Node{.kind = Kind::kList, .items = {node}} : node, base);
  };
  binding.json_schema = either(binding.json_schema, item_schema);
  return binding;
}

std::string read_text(const Node& node, const std::string& type, const Check& check) {
  const std::string& value = scalar_text(node, type);
  if (check) check(value);
  return value;
}

fs::path resolve(const std::string& written, const fs::path& base) {
  const char* const home = std::getenv("HOME");
  if (home != nullptr && (written == "~" || written.starts_with("~/"))) {
    return home + written.substr(1);
  }
  const fs::path joined = fs::absolute(base / written);
  std::error_code error;
  const fs::path resolved = fs::weakly_canonical(joined, error);
  return error ? joined : resolved;
}

}  // namespace

void reject(const std::string& type, std::string_view value) {
  throw InputError(strf("must be {}, not {}", type, in_quotes(value)));
}

Binding boolean(bool& target) {
  const std::string type = "true or false";
  return {type, Shape::kSwitch,
          [&target, type](const Node& node, const fs::path&) {
            const auto value = parse_boolean(scalar_text(node, type));
            if (!value) reject_node(type, node);
            target = *value;
          },
          [&target] { return Node::scalar(target ? "true" : "false"); }, schema_of_boolean};
}

Binding integer(std::int64_t& target, IntegerRange range) { return required(target, range); }
Binding number(double& target, NumberRange range) { return required(target, range); }

Binding integer(std::optional<std::int64_t>& target, IntegerRange range) {
  return nullable(target, range);
}

Binding number(std::optional<double>& target, NumberRange range) { return nullable(target, range); }

Binding integers(std::vector<std::int64_t>& target, IntegerRange range) {
  return list_or_item(target, "a list of integers", schema_for(range),
                      [range](const Node& item) { return read(item, range); });
}

Binding numbers(std::vector<double>& target, NumberRange range) {
  return list_or_item(target, "a list of numbers", schema_for(range),
                      [range](const Node& item) { return read(item, range); });
}

Binding text(std::string& target, const std::string& type, const Check& check) {
  return {type, Shape::kScalar,
          [&target, type, check](const Node& node, const fs::path&) {
            target = node.kind == Kind::kNull ? "" : read_text(node, type, check);
          },
          [&target] { return write(target); }, schema_of_scalar};
}

Binding texts(std::vector<std::string>& target, const Check& check) {
  return list(target, "a list such as [a, b]", schema_of_scalar,
              [check](const Node& item) { return read_text(item, "a list of words", check); });
}

Binding words(std::vector<std::string>& target, const Check& check) {
  Binding binding = texts(target, check);
  binding.assign = [assign = binding.assign](const Node& node, const fs::path& base) {
    if (node.kind != Kind::kScalar) return assign(node, base);
    const std::string escaped_comma(1, '\0');
    Node list{.kind = Kind::kList};
    for (const std::string& word : split(replace_all(node.text, ",,", escaped_comma), ',')) {
      if (!word.empty()) list.items.push_back(Node::scalar(replace_all(word, escaped_comma, ",")));
    }
    assign(list, base);
  };
  binding.json_schema = either(binding.json_schema, schema_of_scalar);
  return binding;
}

Binding path(fs::path& target) {
  const std::string type = "a path";
  return {type, Shape::kScalar,
          [&target, type](const Node& node, const fs::path& base) {
            if (node.kind == Kind::kNull) return target.clear();
            if (scalar_text(node, type).empty()) reject_node(type, node);
            if (is_url(node.text))
              reject_node(
                  "a local path (for a bucket, mount it or copy the files yourself) and not a URL",
                  node);
            target = resolve(node.text, base);
          },
          [&target] { return target.empty() ? Node{} : write(target.native()); }, schema_of_scalar};
}

Binding variables(std::map<std::string, std::string>& target) {
  const std::string type = "a mapping such as {NAME: value}";
  return {type, Shape::kMap,
          [&target, type](const Node& node, const fs::path&) {
            if (node.kind != Kind::kMap && node.kind != Kind::kNull) reject_node(type, node);
            for (const Node& entry : node.items) {
              if (entry.key.empty() || contains(entry.key, "=")) {
                throw InputError(strf("has {}, which is no variable name", in_quotes(entry.key)));
              }
              target[entry.key] = entry.kind == Kind::kNull ? "" : scalar_text(entry, type);
            }
          },
          [&target] {
            Node node{.kind = Kind::kMap};
            for (const auto& [name, value] : target)
              node.items.emplace_back(write(value)).key = name;
            return node;
          },
          [] {
            return strf(R"({{"type": ["object", "null"], "additionalProperties": {}}})",
                        schema_of_scalar());
          }};
}

Binding choice(const std::vector<std::string>& names, const std::function<void(std::size_t)>& set,
               const std::function<std::size_t()>& get) {
  return {"one of " + join(names, ", "), Shape::kScalar,
          [names, set](const Node& node, const fs::path&) { set(read_choice(node, names)); },
          [names, get] { return write(names.at(get())); }, schema_for(names)};
}

Binding choice(std::string& target, const std::vector<std::string>& names) {
  return choice(
      names, [&target, names](std::size_t index) { target = names[index]; },
      [&target, names] {
        return static_cast<std::size_t>(std::ranges::find(names, target) - names.begin());
      });
}

Binding choices(std::vector<std::string>& target, const std::vector<std::string>& names) {
  return list_or_item(target, "a list of " + join(names, ", "), schema_for(names),
                      [names](const Node& item) { return names[read_choice(item, names)]; });
}

}  // namespace dtrain::config
