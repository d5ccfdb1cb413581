#include "dtrain/config/load.h"

#include <algorithm>
#include <map>
#include <set>

#include "dtrain/config/inferred.h"
#include "dtrain/config/schema.h"
#include "dtrain/config/variables.h"
#include "dtrain/error.h"
#include "dtrain/text.h"

namespace dtrain {
namespace config {
namespace {

using Kind = Node::Kind;

std::string leaf_of(const std::string& key) { return key.substr(key.rfind('.') + 1); }

std::string section_of(const std::string& key) {
  const std::size_t dot = key.rfind('.');
  return dot == std::string::npos ? "" : key.substr(0, dot);
}

/// Applies values to a Config through its schema, and collects what is wrong with them.
class Loader {
 public:
  explicit Loader(Config& config) : fields_(fields(config)) {
    for (const Field& field : fields_) sections_.insert(section_of(field.key));
  }

  void apply_file(const fs::path& file, const Document& document) {
    const Source source{printable(file.native()), true, file.parent_path()};
    for (const SyntaxError& error : document.errors) report(source.at(error.line), error.message);
    if (!document.is_whole) throw_problems();
    places_[""] = source.at(1);
    apply_section("", document.root, source);
  }

  void apply_settings(const std::vector<Setting>& settings) {
    for (const Setting& setting : settings) apply(setting.key, setting.value, {setting.origin});
  }

  void apply_unless_given(const std::vector<Setting>& settings) {
    for (const Setting& setting : settings) {
      if (!places_.contains(setting.key)) apply(setting.key, setting.value, {setting.origin});
    }
  }

  void require(const std::string& key, std::string_view example) {
    // With a misspelt key already reported, "missing" would only be its echo.
    if (!places_.contains(key) && !saw_unknown_key_) {
      troubled_.insert(key.substr(0, key.find('.')));
      report(place_of(key), strf("'{}' is missing; add, for example, {}", key, example));
    }
  }

  void report_conflicts(const Config& config) {
    // Beside a value that was refused, a conflict may be only its echo.
    for (const auto& [key, message] : find_conflicts(config)) {
      if (!troubled_.contains("") && !troubled_.contains(section_of(key)))
        report(place_of(key), message);
    }
  }

  void throw_problems() {
    constexpr std::size_t kMostShown = 50;
    if (problems_.size() > kMostShown) {
      const std::size_t more = problems_.size() - kMostShown;
      problems_.resize(kMostShown);
      problems_.push_back(strf("and {} more", more));
    }
    if (!problems_.empty()) throw InputError(join(problems_, "\n"));
  }

 private:
  struct Source {
    std::string name;
    bool has_lines = false;
    fs::path base;

    std::string at(int line) const { return has_lines ? strf("{}:{}", name, line) : name; }
  };

  void report(const std::string& place, const std::string& message) {
    problems_.push_back(strf("{}: {}", place, message));
  }

  std::string place_of(const std::string& key) const {
    const auto found = places_.find(key);
    if (found != places_.end()) return found->second;
    return key.empty() ? "config" : place_of(section_of(key));
  }

  const Field* find_field(const std::string& key) const {
    const auto found = std::ranges::find(fields_, key, &Field::key);
    return found == fields_.end() ? nullptr : &*found;
  }

  void apply(const std::string& key, const Node& value, const Source& source) {
    const std::string place = source.at(value.line);
    places_[key] = place;
    if (const Field* field = find_field(key)) {
      try {
        const bool expands = source.has_lines && expands_variables(key);
        field->binding.assign(expands ? with_variables_expanded(value) : value, source.base);
      } catch (const InputError& error) {
        troubled_.insert(key.substr(0, key.find('.')));
        // A flag or a variable is its own name for the setting.
        const bool names_itself = place.starts_with("--") || place == to_upper(place);
        problems_.push_back(names_itself && !source.has_lines
                                ? strf("{} {}", place, error.what())
                                : strf("{}: '{}' {}", place, key, error.what()));
      }
    } else if (!key.empty() && sections_.contains(key)) {
      apply_section(key, value, source);
    } else if (const Field* map = find_field(section_of(key));
               map != nullptr && map->binding.shape == Binding::Shape::kMap) {
      Node entries{.kind = Kind::kMap, .items = {value}, .line = value.line};
      entries.items[0].key = leaf_of(key);
      apply(map->key, entries, source);
    } else {
      saw_unknown_key_ = true;
      troubled_.insert(sections_.contains(section_of(key)) ? section_of(key) : "");
      report(place, strf("unknown key {}; {}", in_quotes(key), suggest(key)));
    }
  }

  void apply_section(const std::string& section, const Node& node, const Source& source) {
    if (node.kind != Kind::kMap && node.kind != Kind::kNull) {
      const auto in_section = [&](const Field& field) { return section_of(field.key) == section; };
      saw_unknown_key_ = true;
      troubled_.insert(section);
      report(source.at(node.line),
             strf("{} must be a mapping of keys to values, such as {{{}: ...}}",
                  section.empty() ? "a config" : in_quotes(section),
                  leaf_of(std::ranges::find_if(fields_, in_section)->key)));
      return;
    }
    for (const Node& entry : node.items) {
      // As in Compose files, top-level x- keys are a place to keep anchors.
      if (section.empty() && entry.key.starts_with("x-")) continue;
      apply(section.empty() ? entry.key : section + "." + entry.key, entry, source);
    }
  }

  std::string suggest(const std::string& key) const {
    if (to_integer(leaf_of(key)))
      return "if that is the rest of a number, write it as 0.1 or 1_000, without a comma";
    std::vector<std::string> keys(std::next(sections_.begin()), sections_.end());
    std::vector<std::string> same_leaf;
    for (const Field& field : fields_) {
      keys.push_back(field.key);
      if (leaf_of(field.key) == leaf_of(key)) same_leaf.push_back(field.key);
    }
    const std::string closest = nearest(key, keys);
    const bool is_slip = edit_distance(to_lower(key), closest) <= 2;
    if (is_slip || !same_leaf.empty()) {
      return strf("did you mean '{}'?", is_slip ? closest : nearest(key, same_leaf));
    }
    std::erase_if(keys, [&](const auto& other) { return section_of(other) != section_of(key); });
    if (keys.empty()) return strf("the nearest valid key is '{}'", closest);
    std::ranges::transform(keys, keys.begin(), leaf_of);
    return strf("the nearest valid key is '{}' (here: {})", nearest(leaf_of(key), keys),
                join(keys, ", "));
  }

  std::vector<Field> fields_;
  std::set<std::string> sections_;
  std::map<std::string, std::string> places_;  // where each key was last set
  std::vector<std::string> problems_;
  std::set<std::string> troubled_;  // sections with a problem; "" for any
  bool saw_unknown_key_ = false;
};

Document read_document(const fs::path& file) {
  try {
    return parse_yaml(read_file(file, kMaxDocumentBytes + 1));
  } catch (const std::system_error& error) {
    throw InputError(error.what());
  }
}

}  // namespace

Setting parse_override(const std::string& argument) {
  const std::size_t equals = argument.find('=');
  if (equals == std::string::npos || equals == 0) {
    throw InputError(
        strf("{} is not an override; write key=value, as in train.epochs=3", in_quotes(argument)));
  }
  const std::string origin = "override " + in_quotes(argument);
  Document document = parse_yaml(argument.substr(equals + 1));
  if (!document.errors.empty()) throw InputError(origin + ": " + document.errors[0].message);
  return {argument.substr(0, equals), std::move(document.root), origin};
}

}  // namespace config

Config load_config(const fs::path& file, const std::vector<config::Setting>& settings) {
  Config result;
  config::Loader loader(result);
  loader.apply_file(file, config::read_document(file));
  loader.apply_settings(settings);
  if (result.launch.command.empty()) {
    loader.require("data", "data: {format: generated}");
    loader.require("model.name", "model: {name: mlp}");
    loader.apply_unless_given(config::inferred_settings(result));
    loader.report_conflicts(result);
  }
  loader.throw_problems();
  if (result.name.empty()) result.name = file.stem();
  if (result.launch.nproc_per_node.empty() && !result.launch.world_size &&
      !result.launch.has_hosts())
    result.launch.nproc_per_node = "1";
  result.model = with_default_widths(result.model);
  result.optimizer.lr = result.optimizer.peak_rate();
  if (!result.train.epochs && !result.train.max_steps) result.train.epochs = 1;
  return result;
}

Config load_saved_config(const std::string& yaml, const fs::path& file,
                         const std::vector<config::Setting>& settings) {
  Config result;
  config::Loader loader(result);
  config::Document document = config::parse_yaml(yaml);
  if (document.root.find("model") == nullptr) {
    throw InputError(strf("{} is not the config of a model that the built-in worker trained",
                          in_quotes(shown_path(file))));
  }
  std::erase_if(document.root.items, [](const config::Node& top) { return top.key == "launch"; });
  loader.apply_file(file, document);
  loader.apply_settings(settings);
  loader.apply_unless_given(config::settings_of_run(document.root));
  loader.throw_problems();
  return result;
}

LaunchOptions load_launch_options(const std::vector<config::Setting>& settings) {
  Config result;
  config::Loader loader(result);
  loader.apply_settings(settings);
  loader.throw_problems();
  return result.launch;
}

std::string to_yaml(Config config) {
  using config::Node;
  config.launch.run_dir.clear();
  config.launch.resume = config.launch.detach = false;
  Node root{.kind = Node::Kind::kMap};
  for (const config::Field& field : config::fields(config)) {
    const std::string section = config::section_of(field.key);
    if (!config.launch.command.empty() && section != "launch" && field.key != "name") continue;
    if (!section.empty() && root.find(section) == nullptr) {
      root.items.push_back({.kind = Node::Kind::kMap, .key = section});
    }
    Node& parent = section.empty() ? root : root.items.back();
    const Node value = field.binding.current();
    parent.items
        .emplace_back(config::expands_variables(field.key) ? config::with_variables_escaped(value)
                                                           : value)
        .key = config::leaf_of(field.key);
  }
  return config::write_yaml(root);
}

void write_config(const fs::path& file, const std::string& yaml, Durability durability) {
  const config::Document document = config::parse_yaml(yaml);
  const config::Node* const launch = document.root.find("launch");
  const auto has = [&](std::string_view key) {
    const config::Node* const value = launch == nullptr ? nullptr : launch->find(key);
    return value != nullptr && value->kind != config::Node::Kind::kNull &&
           (!value->items.empty() || !value->text.empty());
  };
  const Readers readers = has("env") || has("command") || has("on_event") || has("health_check")
                              ? Readers::kOwner
                              : Readers::kByUmask;
  replace_file(file, durability, [&](const ByteSink& sink) { sink(yaml); }, readers);
}

}  // namespace dtrain
