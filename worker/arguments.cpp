#include "arguments.h"

#include <CLI/CLI.hpp>

#include "dtrain/config/load.h"
#include "dtrain/error.h"
#include "dtrain/text.h"

namespace dtrain {
namespace {

constexpr const char* kSynopsis =
    "Usage: dtrain-worker [--run-dir DIR [--resume]] CONFIG.yaml [key=value ...]";

constexpr const char* kDescription =
    "Runs one rank of a training job. Start several with `dtrain launch CONFIG.yaml` or "
    "`torchrun --no-python dtrain-worker CONFIG.yaml`; started by hand, it trains alone.";

}  // namespace

WorkerArguments parse_worker_arguments(int argc, const char* const* argv) {
  WorkerArguments given;
  CLI::App app(kDescription, "dtrain-worker");
  app.usage(kSynopsis);
  app.set_version_flag("--version", "dtrain-worker " DTRAIN_VERSION);
  app.add_option("--run-dir", given.run_dir, "Where the run's files go.")
      ->type_name("DIR")
      ->take_last();
  app.add_flag("--resume", given.resumes, "Continue the run in that directory.");
  app.add_flag("--probe", given.probes)->group("");
  for (const auto& [name, value] : {std::pair("--evaluate", &given.evaluated_run),
                                    {"--predict", &given.predicting_run},
                                    {"--weights", &given.weights},
                                    {"--input", &given.input},
                                    {"--output", &given.output},
                                    {"--split", &given.split}})
    app.add_option(name, *value)->group("");
  app.add_flag("--json", given.prints_json)->group("");
  app.add_option("config", given.config_file)->group("");
  app.allow_extras();  // CLI11 would read an override's brackets as a list of its own
  try {
    app.parse(argc, argv);
    given.overrides = app.remaining();
    // Without a config, the first override has been taken for one.
    if (given.uses_a_model() && !given.config_file.empty())
      given.overrides.insert(given.overrides.begin(), given.config_file);
  } catch (const CLI::CallForHelp&) {
    given.answer = app.help();
  } catch (const CLI::CallForVersion& version) {
    given.answer = strf("{}\n", version.what());
  } catch (const CLI::ParseError& error) {
    given.error = printable(error.what());
  }
  return given;
}

Config WorkerArguments::load_config() const {
  const auto refuse = [](const std::string& why) {
    throw InputError(strf("{}\n{}", why, kSynopsis));
  };
  if (!error.empty()) refuse(error);
  std::vector<config::Setting> settings;
  for (const std::string& word : overrides) {
    if (word.starts_with('-')) refuse("unknown option " + in_quotes(word));
    settings.push_back(config::parse_override(word));
  }
  if (config_file.empty()) refuse("no config given");
  if (run_dir) settings.push_back({"launch.run_dir", config::Node::scalar(*run_dir), "--run-dir"});
  if (resumes) settings.push_back({"launch.resume", config::Node::scalar("true"), "--resume"});
  Config config = dtrain::load_config(config_file, settings);
  if (!config.launch.command.empty()) {
    throw InputError(strf("{} runs its own launch.command; start it with dtrain launch",
                          in_quotes(config_file)));
  }
  return config;
}

}  // namespace dtrain
