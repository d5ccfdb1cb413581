#include "launcher/plan/tracking.h"

#include "dtrain/text.h"

namespace dtrain::launch {

bool is_trackers_variable(const LaunchOptions& options, const std::string& name) {
  return !options.track.empty() && name.starts_with(to_upper(options.track) + "_");
}

Environment tracking_defaults(const Job& job) {
  const std::string& tracker = job.options().track;
  if (tracker.empty() || job.run.id.empty()) return {};
  Environment defaults{{"DTRAIN_TRACK", strf("{}:{}", tracker, job.run.id)}};
  // The others' ids come from their servers, so only the probe can pass them on.
  if (tracker == "wandb")
    defaults.insert({{"WANDB_RUN_ID", job.run.id}, {"WANDB_RESUME", "allow"}});
  return defaults;
}

Environment tracker_environment(const Job& job) {
  Environment environment = job.users_environment();
  const std::vector<std::string>& target = job.request.target;
  if (!target.empty() && !job.options().module &&
      fs::path(target[0]).filename().native().starts_with("python") && !target[0].ends_with(".py"))
    environment.emplace(kTrackerPythonVariable, target[0]);
  return environment;
}

std::string advice_to_send_the_rest(const fs::path& run_dir, const std::string& tracker,
                                    bool sends_weights) {
  return strf("`dtrain track {}{} {}` sends the rest", sends_weights ? "--weights " : "",
              shell_quote(shown_path(run_dir)), tracker);
}

}  // namespace dtrain::launch
