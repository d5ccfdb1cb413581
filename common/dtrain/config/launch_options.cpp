#include "dtrain/config/launch_options.h"

#include "dtrain/config/scalar.h"
#include "dtrain/text.h"

namespace dtrain::config {
namespace {

Binding rank_count(std::string& target) {
  const std::string type = strf("a count from 1 to {}, auto, cpu or gpu", kMaxRanksPerNode);
  Binding binding = text(target, type, [type](const std::string& value) {
    const std::string word = to_lower(value);
    if (word == "auto" || word == "cpu" || word == "gpu") return;
    const auto count = parse_integer(value);
    if (!count || *count < 1 || *count > kMaxRanksPerNode) reject(type, value);
  });
  binding.current = [&target] { return Node::scalar(target); };
  return binding;
}

Binding shown_as(std::string placeholder, Binding binding) {
  binding.placeholder = std::move(placeholder);
  return binding;
}

}  // namespace

std::vector<Field> launch_fields(LaunchOptions& options) {
  return {
      {"launch.nproc_per_node", shown_as("N|auto|cpu|gpu", rank_count(options.nproc_per_node)),
       "Ranks to start; auto is one per GPU, or else one per core."},
      {"launch.max_restarts", shown_as("N", integer(options.max_restarts, {})),
       "How often all ranks are started again after a failure."},
      {"launch.shutdown_timeout",
       shown_as("SECONDS", number(options.shutdown_timeout, {.below = 1e6})),
       "Seconds between asking processes to stop and killing them."},
      {"launch.run_dir", shown_as("DIR", path(options.run_dir)),
       "Where the run's files go; by default runs/<name>-<time>, or a temporary folder without a "
       "config."},
      {"launch.dry_run", boolean(options.dry_run),
       "Print each rank's command and environment, and start nothing."},
      {"launch.env", shown_as("NAME[=VALUE]", variables(options.env)),
       "Extra variables for every rank."},
      {"launch.command", texts(options.command),
       "A program and its arguments, to run in place of the built-in worker."},
      {"launch.module", boolean(options.module), "The target is a Python module, as in python -m."},
      {"launch.no_python", boolean(options.no_python), "The target is a program; run it directly."},
      {"launch.standalone", boolean(options.standalone),
       "One node with its store on a free loopback port, whatever the other options say."},
      {"launch.master_addr", shown_as("ADDRESS", text(options.master_addr, "an address")),
       "The address that the store listens on."},
      {"launch.master_port", shown_as("PORT", integer(options.master_port, {.max = 65535})),
       "The store's port; 0 takes a free one."},
  };
}

}  // namespace dtrain::config
