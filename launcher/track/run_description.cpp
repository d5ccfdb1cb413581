#include "launcher/track/run_description.h"

#include <algorithm>

#include <nlohmann/json.hpp>

#include "dtrain/config/load.h"
#include "dtrain/text.h"
#include "launcher/observe/history.h"
#include "launcher/observe/secrets.h"
#include "launcher/track/weights.h"
#include "runtime/checkpoint/folder.h"

namespace dtrain::launch {
namespace {

std::string stamp_of(const fs::path& file) {
  std::error_code missing;
  return strf("{} {}", fs::file_size(file, missing),
              fs::last_write_time(file, missing).time_since_epoch().count());
}

/// The arguments have a prefix, so that they do not clash with what a script logs under their
/// names.
RunSettings::Values parameters_of(const RunSettings& settings) {
  const RunSettings::Values defaults = parse_settings(to_yaml({})).keys;
  RunSettings::Values parameters;
  for (const auto& [name, value] : settings.arguments)
    parameters.emplace_back(
        "args." + name.substr(std::min(name.find_first_not_of('-'), name.size())), value);
  for (const auto& key : settings.keys) {
    if (!key.first.starts_with("launch.") || std::ranges::count(defaults, key) == 0)
      parameters.push_back(key);
  }
  return parameters;
}

}  // namespace

RunDescription::RunDescription(const RunDirectory& run, const Environment& environment)
    : run_(run), secrets_(read_history(run, Detail::kWithSettings).settings.secrets) {
  add_secrets(environment, Variables::kInherited, secrets_);
}

std::string RunDescription::masked(const std::string& text) const {
  return masked_message(text, secrets_);
}

const std::string& RunDescription::text() {
  const std::string stamp =
      strf("{} {} {}", stamp_of(run_.events()), stamp_of(run_.summary()), run_.is_in_use());
  if (stamp == stamp_) return text_;
  const RunHistory history = read_history(run_, Detail::kWithSettings);
  const RunSettings& settings = history.settings;
  Json parameters = Json::object();
  for (const auto& [name, value] : parameters_of(settings))
    parameters[without_secrets(name, secrets_)] = without_secrets(value, secrets_);
  std::vector<std::string> failures;
  for (const RunHistory::Attempt& attempt : history.attempts) {
    if (!attempt.failure.empty())
      failures.push_back(strf("attempt {}: {}", attempt.number, masked(attempt.failure)));
  }
  std::vector<std::string> findings;
  findings.reserve(history.findings.size());
  for (const CheckFinding& finding : history.findings)
    findings.push_back(masked(describe(finding)));
  // Every field is there each time, so that a resumed run leaves nothing of an earlier verdict.
  Json summary{{"status", history.state},
               {"attempts", history.attempts.size()},
               {"restarts", history.earlier_restarts + history.restarts},
               {"world_size", history.attempts.empty() ? 0 : history.attempts.back().world_size},
               {"goodput", history.goodput ? Json(*history.goodput) : Json("")},
               {"failures", join(failures, "\n")},
               {"findings", join(findings, "\n")},
               {"root_cause", masked(history.root_cause)},
               {"warning", history.warning},
               {"command", without_secrets(settings.command, secrets_)},
               {"run_dir", run_.root().native()}};
  is_running_ = history.state == "running";
  stamp_ = stamp;
  return text_ = to_text({{"name", run_.root().filename().native()},
                          {"began", history.began.value_or(0)},
                          {"ended", history.attempts.empty() ? history.began.value_or(0)
                                                             : history.attempts.back().ended},
                          {"is_script", !settings.command.empty()},
                          {"parameters", parameters},
                          {"summary", summary}});
}

Json RunDescription::files(const fs::path& scratch, const Json& sent) const {
  Json files = Json::array();
  const auto add = [&](const std::string& name, const std::string& stamp,
                       const std::function<fs::path()>& locate) {
    if (sent.value(name, "") == stamp) return;
    if (const fs::path path = locate(); !path.empty())
      files.push_back({{"name", name}, {"path", path.native()}, {"stamp", stamp}});
  };
  std::vector<fs::path> paths{run_.model(), run_.description(), run_.gpt_config(),
                              run_.torchscript(), run_.folds()};
  // A script's own config.json could hold anything.
  if (!is_present(run_.description()))
    paths = {run_.model(), run_.root() / "model.pt", run_.folds()};
  for (int fold = 1; is_present(run_.fold(fold).root()); ++fold)
    paths.push_back(run_.fold(fold).model());
  for (const fs::path& path : paths) {
    if (is_present(path))
      add(path.lexically_relative(run_.root()), stamp_of(path), [&] { return path; });
  }
  const std::optional<fs::path> saved = runtime::latest_checkpoint_in(run_.root());
  if (!is_present(run_.model()) && saved) {
    add(run_.model().filename(), stamp_of(*saved / kManifestName), [&] {
      Weights weights(*saved);
      if (weights.is_empty()) return fs::path();
      weights.write(scratch);
      return scratch;
    });
  }
  return files;
}

}  // namespace dtrain::launch
