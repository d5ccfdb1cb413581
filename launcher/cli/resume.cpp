#include "launcher/cli/resume.h"

#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstring>

#include "dtrain/error.h"
#include "dtrain/run_directory.h"
#include "dtrain/text.h"
#include "launcher/mirror/source.h"
#include "launcher/observe/secrets.h"
#include "launcher/plan/tracking.h"
#include "runtime/checkpoint/folder.h"

namespace dtrain::launch {
namespace {

using config::Node;

/// The `launch.command` of a config as dtrain writes them. Nothing for any other file.
std::optional<std::vector<std::string>> command_in(const std::string& yaml) {
  const config::Document document = config::parse_yaml(yaml);
  const Node* const launch = document.root.find("launch");
  const Node* const command = launch == nullptr ? nullptr : launch->find("command");
  if (command == nullptr) return std::nullopt;
  std::vector<std::string> words;
  std::ranges::transform(command->items, std::back_inserter(words), &Node::text);
  return words;
}

/// The config that `--resume` goes by, and whether it runs a command or the built-in worker.
struct Recorded {
  fs::path file;
  bool has_command = false;
};

std::optional<Recorded> find_recorded(const RunDirectory& run) {
  if (is_present(run.command())) return Recorded{run.command(), true};
  const auto command = command_in(read_if_present(run.config()).value_or(""));
  if (!command) return std::nullopt;
  return Recorded{run.config(), !command->empty()};
}

/// The built-in worker's checkpoints have its config.
void restore_config(const RunDirectory& run) {
  for (const auto& entry : runtime::CheckpointFolder(run.checkpoints()).list()) {
    try {
      const std::string config = runtime::open_checkpoint(entry.path).info.config;
      if (!config.empty()) replace_file(run.config(), config, Durability::kProcessCrash);
      return;
    } catch (const runtime::DamagedCheckpoint&) {
      continue;
    }
  }
}

void inherit(const std::string& parent, bool lacks_target, ResumeArguments& result) {
  const auto recorded = is_url(parent) ? std::nullopt : find_recorded(RunDirectory(parent));
  if (!recorded && lacks_target) {
    throw InputError(
        strf("--fork-from: {} has no record of a command or config; add one at the end",
             in_quotes(parent)));
  }
  if (!recorded) return;
  result.parent = parent;
  if (lacks_target) result.arguments.insert(result.arguments.begin(), recorded->file);
  if (!lacks_target && recorded->has_command) result.recorded_options = recorded->file;
}

/// Empty if the command cannot be written as text, and so would not come back as it is.
std::string to_command_yaml(const std::vector<std::string>& target, const LaunchOptions& options) {
  Config config{.name = fs::path(target[0]).stem(), .launch = options};
  config.launch.command = target;
  std::error_code ignored;
  config.launch.working_dir = fs::current_path(ignored);
  std::string yaml = to_recorded_yaml(config);
  return command_in(yaml) == target ? yaml : "";
}

}  // namespace

std::string to_recorded_yaml(Config config) {
  const auto is_of_a_store = [&](const std::string& name) {
    constexpr std::array kPrefixes{"AWS_", "AZURE_", "GOOGLE_", "FSSPEC_"};
    return !config.launch.mirror.empty() &&
           std::ranges::any_of(kPrefixes, [&](const char* one) { return name.starts_with(one); });
  };
  std::erase_if(config.launch.env, [&](const auto& variable) {
    return (is_trackers_variable(config.launch, variable.first) || is_of_a_store(variable.first)) &&
           holds_a_secret(variable.first, variable.second);
  });
  return to_yaml(std::move(config));
}

ResumeArguments expand_resume(const std::vector<std::string>& typed,
                              const std::vector<Option>& flags) {
  std::error_code ignored;
  ResumeArguments result{spell_out_resume(typed, flags, [&](const std::string& word) {
    if (is_url(word)) return false;
    const fs::file_type type = fs::status(word, ignored).type();
    if (type == fs::file_type::directory || type == fs::file_type::none) return false;
    return type != fs::file_type::not_found || contains(word, "=") ||
           !find_program(word, current_environment()).empty();
  })};
  const auto [ours, target] = split_arguments(result.arguments, flags);
  const auto flag = std::ranges::find(ours, "--run-dir");
  const bool lacks_target =
      target.empty() || (contains(target[0], "=") && !fs::exists(target[0], ignored));
  const bool resumes = std::ranges::count(ours, "--resume") > 0 && flag != ours.end();
  const bool is_vacant =
      !resumes || (!is_url(*std::next(flag)) && !RunDirectory(*std::next(flag)).holds_a_run());
  if (const auto fork = std::ranges::find(ours, "--fork-from"); fork != ours.end() && is_vacant) {
    inherit(split_at_step(*std::next(fork)).first, lacks_target, result);
    return result;
  }
  const bool may_fetch = is_vacant && std::ranges::count(ours, "--mirror") > 0;
  if (!resumes || ((result.arguments == typed || may_fetch) && !lacks_target)) return result;

  refuse_url(*std::next(flag), "the run to resume");
  const std::string name = in_quotes(*std::next(flag));
  try {
    const RunDirectory run(*std::next(flag));
    if (!run.holds_a_run() && !is_present(run.checkpoints()))
      throw InputError(strf("--resume: {} holds no run; name a run's directory", name));
    if (lacks_target && !run.holds_a_run()) restore_config(run);
    const std::optional<Recorded> recorded = find_recorded(run);
    if (!lacks_target) {
      if (recorded && recorded->has_command) result.recorded_options = recorded->file;
      return result;
    }
    if (!recorded && !is_present(run.config()))
      throw InputError(strf("--resume: {} has no record of its command; add it at the end", name));
    result.arguments.insert(result.arguments.begin(), recorded ? recorded->file : run.config());
    return result;
  } catch (const std::system_error& error) {
    throw InputError(strf("cannot resume {}: {}", name, error.what()));
  }
}

JobRequest request_for_program(const std::vector<std::string>& target,
                               const std::vector<config::Setting>& settings,
                               const std::optional<fs::path>& recorded_options) {
  JobRequest request{.target = target};
  if (recorded_options) {
    // These describe the old command, and not how the job is run.
    std::vector<config::Setting> all;
    for (const char* reset : {"module=false", "no_python=false", "run_path=false", "working_dir=~"})
      all.push_back(config::parse_override(strf("launch.{}", reset)));
    all.insert(all.end(), settings.begin(), settings.end());
    request.options = load_config(*recorded_options, all).launch;
    request.options.command.clear();
  } else {
    request.options = load_launch_options(settings);
  }

  request.is_run_unnamed = request.options.run_dir.empty() && !request.options.needs_own_run();
  // A program that is run in the directory of a training config, say to evaluate, is only a guest.
  const auto recorded = request.options.resume && !request.options.run_dir.empty()
                            ? find_recorded(RunDirectory(request.options.run_dir))
                            : std::nullopt;
  if (!recorded || recorded->has_command)
    request.command_yaml = to_command_yaml(target, request.options);
  return request;
}

JobRequest request_for_recorded(const fs::path& file) {
  const Config config = load_config(file, {});
  return {.options = config.launch, .target = config.launch.command, .name = config.name};
}

void keep_to_itself(LaunchOptions& options) {
  options.log_dir.clear();
  options.track = options.mirror = options.fork_from = options.on_event = "";
  options.detach = false;
}

std::optional<std::string> enter_working_directory(const LaunchOptions& options) {
  const fs::path& wanted = options.working_dir;
  if (std::error_code ignored; wanted.empty() || fs::equivalent(wanted, ".", ignored)) return {};
  if (::chdir(wanted.c_str()) != 0) {
    return strf("cannot enter launch.working_dir, {} ({}); the command runs here instead",
                in_quotes(wanted.native()), std::strerror(errno));
  }
  ::setenv("PWD", wanted.c_str(), 1);
  return {};
}

}  // namespace dtrain::launch
