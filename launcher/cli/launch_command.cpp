#include <unistd.h>

#include <algorithm>
#include <span>

#include "dtrain/config/load.h"
#include "dtrain/config/schema.h"
#include "dtrain/error.h"
#include "dtrain/run_directory.h"
#include "dtrain/text.h"
#include "launcher/cli/arguments.h"
#include "launcher/cli/commands.h"
#include "launcher/cli/parser.h"
#include "launcher/cli/resume.h"
#include "launcher/job/detach.h"
#include "launcher/job/run_job.h"
#include "launcher/mirror/mirror_process.h"
#include "launcher/plan/resolve.h"
#include "launcher/plan/topology.h"

namespace dtrain::launch {
namespace {

using config::Node;
using config::Setting;
using Shape = config::Binding::Shape;

constexpr std::string_view kSection = "launch.";

/// The flags come from the config's schema, so the two cannot drift apart.
std::vector<Option> launch_options() {
  LaunchOptions defaults;
  std::vector<Option> options;
  for (const auto& [key, binding, help, flag] : config::launch_fields(defaults)) {
    if (flag.group.empty()) continue;
    const std::string initial = binding.shape == Shape::kScalar ? binding.current().text : "";
    options.push_back({.name = replace_all(key.substr(kSection.size()), "_", "-"),
                       .letter = flag.letter,
                       .value_name = flag.placeholder,
                       .help = initial.empty() || initial == flag.placeholder
                                   ? help
                                   : strf("{} Default: {}", help, initial),
                       .group = flag.group});
  }
  return options;
}

Setting to_setting(const Option& option, const std::string& value, std::string origin,
                   const Environment& environment) {
  Setting setting{std::string(kSection) + replace_all(option.name, "-", "_"), Node::scalar(value),
                  std::move(origin)};
  if (option.name == "env") {
    // NAME=VALUE, or NAME alone for the value that it has here.
    const std::size_t equals = value.find('=');
    setting.value = {
        .kind = Node::Kind::kMap,
        .items = {Node::scalar(equals == std::string::npos ? value_of(environment, value)
                                                           : value.substr(equals + 1))}};
    setting.value.items[0].key = value.substr(0, equals);
  }
  return setting;
}

/// The variables that can stand for an option, the strongest first.
std::vector<std::string> variables_for(const Option& option) {
  std::vector<std::string> names{"PET_" + to_upper(replace_all(option.name, "-", "_"))};
  if (option.name == "shutdown-timeout") names.emplace_back("TORCH_ELASTIC_SHUTDOWN_TIMEOUT");
  if (option.name == "log-line-prefix-template")
    names.emplace_back("TORCHELASTIC_LOG_LINE_PREFIX_TEMPLATE");
  return names;
}

JobRequest request_from_config(const std::vector<std::string>& target,
                               const std::vector<Setting>& stronger) {
  std::vector<Setting> settings;
  for (const std::string& word : std::span(target).subspan(1))
    settings.push_back(config::parse_override(word));
  settings.insert(settings.end(), stronger.begin(), stronger.end());
  const Config config = load_config(target[0], settings);
  if (config.launch.command.empty() && (config.launch.module || config.launch.no_python)) {
    throw InputError(
        strf("--module and --no-python are for programs, but {} is a config; leave them out",
             in_quotes(target[0])));
  }
  Config shared = config;
  shared.name.clear();
  shared.launch = {};
  shared.data.path.clear();
  return {.options = config.launch,
          .target = config.launch.command,
          .name = config.name,
          .config_yaml = to_recorded_yaml(config),
          .shared_settings = config.launch.command.empty() ? to_yaml(shared) : "",
          .saves_checkpoints = config.checkpoint.enabled,
          .data_path = config.data.format == DataFormat::kGenerated ? "" : config.data.path};
}

/// These are seldom a script's own.
void warn_of_late_options(const std::vector<std::string>& target, const Given& given) {
  for (const std::string& word : std::span(target).subspan(1)) {
    const std::string flag = replace_all(word.substr(0, word.find('=')), "_", "-");
    for (const std::string name : {"nproc-per-node", "nnodes", "max-restarts", "hang-timeout",
                                   "rdzv-endpoint", "standalone"}) {
      if (flag != "--" + name || given.value(name)) continue;
      warn(
          strf("warning: {} stands after {}, so the program gets it and dtrain does not. If it "
               "is meant for dtrain, put it before that name",
               flag, in_quotes(target[0])));
    }
  }
}

int run_launch(const Subcommand& command, const std::vector<std::string>& arguments) {
  std::vector<Option> flags = with_help(command.options);
  flags.push_back({.name = "print-completion", .value_name = "SHELL"});
  const ResumeArguments expanded = expand_resume(arguments, flags);
  const auto [ours, target] = split_arguments(expanded.arguments, flags);
  if (const auto flag = std::ranges::find(ours, "--print-completion"); flag != ours.end())
    return print_completion(*std::next(flag));
  const auto given = command.parse(ours);
  if (!given) return EXIT_SUCCESS;
  if (target.empty())
    throw given->misuse("nothing to launch; name a config, a script or a program");
  if (!names_a_config(target[0]) && !given->value("no-python"))
    warn_of_late_options(target, *given);
  std::vector<Setting> settings = launch_settings(command.options, *given);
  const bool inherits = expanded.recorded_options || target[0] == expanded.arguments[0];
  if (expanded.parent && inherits && !given->value("mirror"))
    settings.insert(settings.begin(), {"launch.mirror", Node::scalar(""), "--fork-from"});
  JobRequest request = names_a_config(target[0])
                           ? request_from_config(target, settings)
                           : request_for_program(target, settings, expanded.recorded_options);
  if (request.options.resume && request.options.run_dir.empty() && request.options.mirror.empty())
    throw InputError("--resume needs the run's directory, as in --resume runs/NAME");
  std::error_code ignored;
  // A recorded command stays where it is, with any overrides, and does not become a config.yaml.
  const fs::path recorded_in =
      expanded.parent.value_or(request.options.resume ? request.options.run_dir : "");
  if (!recorded_in.empty() && names_a_config(target[0]) &&
      fs::equivalent(target[0], RunDirectory(recorded_in).command(), ignored))
    request.command_yaml = std::exchange(request.config_yaml, "");

  return start_job(std::move(request));
}

}  // namespace

std::vector<Setting> launch_settings(const std::vector<Option>& options, const Given& given) {
  const Environment environment = current_environment();
  std::vector<Setting> settings;
  for (const Option& option : options) {
    const std::vector<std::string>& values = given.values.at(option.name);
    const bool adds_up = option.name == "preload" && !values.empty();
    for (const std::string& value : adds_up ? std::vector{join(values, ",")} : values)
      settings.push_back(to_setting(option, value, "--" + option.name, environment));
    if (!values.empty()) continue;
    for (const std::string& variable : variables_for(option)) {
      std::string value = value_of(environment, variable);
      if (value.empty()) continue;
      // For a switch, torchrun takes any integer but 0 as yes.
      if (option.value_name.empty() && to_integer(value).value_or(0) != 0) value = "true";
      settings.push_back(to_setting(option, value, variable, environment));
      break;
    }
  }
  return settings;
}

int start_job(JobRequest request) {
  LaunchOptions& options = request.options;
  if (!options.mirror.empty()) check_mirror_url(options.mirror);
  if (!options.fork_from.empty() && !is_url(options.fork_from))
    options.fork_from = fs::absolute(options.fork_from);
  if (options.attach && (options.no_probe || request.target.empty()))
    throw InputError("--attach needs a Python program, and the probe");
  if (!options.accelerate_config.empty() && !options.attach) {
    throw InputError(
        "dtrain reads Accelerate's config only with --attach. Add that, or give its settings as "
        "variables, such as --env ACCELERATE_MIXED_PRECISION=bf16");
  }
  if (options.attach && !options.accelerate_config.empty() &&
      !is_present(options.accelerate_config))
    throw InputError("there is no file " + in_quotes(options.accelerate_config.native()));
  const std::optional<std::string> note = enter_working_directory(request.options);
  const std::optional<std::string> binding_note = undo_default_mpi_binding(current_environment());
  Machine machine = Machine::detect();
  request.rendezvous = arrange_rendezvous(request.options, machine.environment);
  Job job = resolve(std::move(request), std::move(machine));
  if (note) job.notes.push_back(*note);
  if (binding_note) job.notes.push_back(*binding_note);
  if (job.options().dry_run) return print(describe_job(std::move(job)));
  if (job.options().detach) return run_detached(std::move(job));
  return run_job(std::move(job)).exit_code;
}

Subcommand launch_command() {
  return {
      .name = "launch",
      .summary = "Train from a config, or run a script or program on several ranks",
      .synopsis =
          "[options] CONFIG.yaml [key=value ...]\n"
          "       dtrain launch [options] SCRIPT.py | -m MODULE | --no-python PROGRAM [arguments]",
      .options = launch_options(),
      .description = "Start a rank per device and supervise them until the job ends.",
      .examples = R"(
Each option is also a variable (PET_NPROC_PER_NODE) and a config key (launch.nproc_per_node).
A flag beats a variable, which beats the config.

Examples:
  dtrain launch --nproc-per-node 2 configs/fashion_mnist.yaml train.epochs=1
  dtrain launch --nproc-per-node auto --max-restarts 3 train.py --lr 0.1
  dtrain launch --resume runs/fashion-20260101-120000 train.epochs=5
  dtrain launch --hostfile hosts configs/fashion_mnist.yaml
  dtrain launch --nproc-per-node 2 --dry-run --no-python ./my_program
)",
      .body = run_launch};
}

std::vector<Option> with_help(std::vector<Option> options) {
  options.push_back({"help", 'h'});
  return options;
}

int run_agent() { return run_ssh_agent(read_agent_spec(STDIN_FILENO)).exit_code; }

}  // namespace dtrain::launch
