#include "launcher/cli/parser.h"

#include <unistd.h>

#include <CLI/CLI.hpp>

#include "dtrain/error.h"
#include "dtrain/files.h"
#include "dtrain/text.h"

namespace dtrain::launch {

namespace {

std::int64_t to_number(const std::string& name, const std::string& text, std::int64_t least,
                       std::int64_t most) {
  const auto number = to_integer(trim(text));
  if (number && *number >= least && *number <= most) return *number;
  throw InputError(strf("--{} takes a whole number from {} {}, not {}", name, least,
                        most == INT64_MAX ? "up" : strf("to {}", most), in_quotes(text)));
}

}  // namespace

std::optional<std::int64_t> Given::number(const std::string& name, std::int64_t least,
                                          std::int64_t most) const {
  return has(name) ? std::optional(to_number(name, *value(name), least, most)) : std::nullopt;
}

std::set<std::int64_t> Given::ranks() const {
  std::set<std::int64_t> all;
  for (const std::string& list : values.at("rank")) {
    for (const std::string& word : list.empty() ? std::vector{list} : split(list, ','))
      all.insert(to_number("rank", word, 0, 1'000'000));
  }
  return all;
}

int Subcommand::run(const Arguments& arguments) const {
  if (body.index() == 1) return std::get<1>(body)(*this, arguments);
  const std::optional<Given> given = parse(arguments);
  return given ? std::get<0>(body)(*given) : EXIT_SUCCESS;
}

// This is the only file that includes CLI11, which is slow to compile.
std::optional<Given> Subcommand::parse(const Arguments& arguments) const {
  CLI::App app(description.empty() ? summary : description, "dtrain " + name);
  Given given{.usage = strf("Usage: dtrain {} {}", name, synopsis)};
  app.usage(given.usage);
  app.add_option("operands", given.operands)->group("");
  app.get_help_ptr()->group(options.empty() ? "Options" : options[0].group);
  app.get_formatter()->column_width(34);
  std::vector<CLI::Option*> added;
  for (const Option& option : options) {
    const std::string names =
        (option.letter != '\0' ? strf("-{},--", option.letter) : "--") + option.name;
    CLI::Option* const parsed = option.value_name.empty()
                                    ? app.add_flag(names)
                                    : app.add_option(names)->type_name(option.value_name);
    added.push_back(parsed->description(option.help)->group(option.group)->take_all());
  }
  try {
    app.parse(std::vector<std::string>(arguments.rbegin(), arguments.rend()));
  } catch (const CLI::CallForHelp&) {
    std::ignore = write_all(STDOUT_FILENO, app.help() + examples);
    return std::nullopt;
  } catch (const CLI::ParseError& error) {
    throw InputError(strf("{} (see dtrain {} --help)", printable(error.what()), name));
  }
  if (given.operands.size() < operands.first) throw given.misuse("an argument is missing");
  if (given.operands.size() > operands.second)
    throw given.misuse(in_quotes(given.operands[operands.second]) + " was not expected");
  for (std::size_t i = 0; i < options.size(); ++i)
    given.values[options[i].name] = added[i]->results();
  return given;
}

}  // namespace dtrain::launch
