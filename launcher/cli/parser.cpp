#include "launcher/cli/parser.h"

#include <unistd.h>

#include <CLI/CLI.hpp>

#include "dtrain/error.h"
#include "dtrain/files.h"
#include "dtrain/text.h"

namespace dtrain::launch {

std::optional<Given> parse_options(const std::string& command, const Usage& usage,
                                   const std::vector<std::string>& arguments,
                                   const std::vector<Option>& options) {
  CLI::App app(usage.description, "dtrain " + command);
  app.usage(usage.synopsis);
  Given given;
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
    std::ignore = write_all(STDOUT_FILENO, app.help() + usage.examples);
    return std::nullopt;
  } catch (const CLI::ParseError& error) {
    throw InputError(strf("{} (see dtrain {} --help)", printable(error.what()), command));
  }
  if (given.operands.size() < usage.operands.first)
    throw InputError("an argument is missing\n" + usage.synopsis);
  if (given.operands.size() > usage.operands.second)
    throw InputError(strf("{} was not expected\n{}",
                          in_quotes(given.operands[usage.operands.second]), usage.synopsis));
  for (std::size_t i = 0; i < options.size(); ++i)
    given.values[options[i].name] = added[i]->results();
  return given;
}

}  // namespace dtrain::launch
