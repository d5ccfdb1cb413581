// Commands that describe dtrain itself, to an editor or a shell.
#include <cstdlib>

#include "dtrain/config/reference.h"
#include "dtrain/error.h"
#include "dtrain/text.h"
#include "launcher/cli/commands.h"

namespace dtrain::launch {
namespace {

std::string bash_completion() {
  std::string names;
  std::string cases;
  for (const auto describe : subcommands()) {
    const Subcommand command = describe();
    names += command.name + " ";
    cases += strf("    {}) words='--help", command.name);
    for (const Option& option : command.options) cases += " --" + option.name;
    cases += "' ;;\n";
  }
  // Where nothing is offered, `-o default` completes file names.
  return strf(R"(_dtrain() {{
  local word=${{COMP_WORDS[COMP_CWORD]}} words='{}--help --version'
  COMPREPLY=()
  if ((COMP_CWORD > 1)); then
    [[ $word == -* ]] || return 0
    case ${{COMP_WORDS[1]}} in
{}    esac
  fi
  COMPREPLY=($(compgen -W "$words" -- "$word"))
}}
complete -o default -F _dtrain dtrain
)",
              names, cases);
}

std::string fish_quoted(std::string_view text) {
  return "'" + replace_all(replace_all(text, "\\", "\\\\"), "'", "\\'") + "'";
}

std::string fish_completion() {
  std::string script;
  for (const auto describe : subcommands()) {
    const Subcommand command = describe();
    script += strf("complete -c dtrain -f -n __fish_use_subcommand -a {} -d {}\n", command.name,
                   fish_quoted(command.summary));
    for (const Option& option : command.options) {
      script += strf("complete -c dtrain -n '__fish_seen_subcommand_from {}' -l {}{} -d {}\n",
                     command.name, option.name, option.value_name.empty() ? "" : " -r",
                     fish_quoted(option.help));
    }
  }
  return script;
}

int run_completion(const Given& given) { return print_completion(given.operands[0]); }

int run_schema(const Given& given) {
  return print(given.value("markdown") ? config::reference_table() : config::json_schema());
}

}  // namespace

int print_completion(const std::string& shell) {
  if (shell == "bash") return print(bash_completion());
  if (shell == "zsh")
    return print("autoload -U +X bashcompinit && bashcompinit\n" + bash_completion());
  if (shell == "fish") return print(fish_completion());
  throw InputError(
      strf("there is completion for bash, zsh and fish, but not for {}", in_quotes(shell)));
}

Subcommand completion_command() {
  return {
      .name = "completion",
      .summary = "Print a shell's completion script",
      .synopsis = "bash|zsh|fish",
      .operands = {1, 1},
      .examples =
          "\nExamples:\n  source <(dtrain completion bash)\n  dtrain completion fish | source\n",
      .body = run_completion};
}

Subcommand schema_command() {
  return {.name = "schema",
          .summary = "Print the config's JSON Schema, for editors",
          .synopsis = "[--markdown]",
          .options = {{.name = "markdown", .help = "Print the table of keys instead."}},
          .examples =
              "\nExample:\n  dtrain schema >dtrain.schema.json\nand begin a config with\n"
              "  # yaml-language-server: $schema=dtrain.schema.json\n",
          .body = run_schema};
}

}  // namespace dtrain::launch
