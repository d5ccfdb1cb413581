// `dtrain evaluate` and `dtrain predict`: jobs of the built-in worker that use a trained model.
#include <algorithm>
#include <span>

#include "dtrain/error.h"
#include "dtrain/run_directory.h"
#include "dtrain/text.h"
#include "launcher/cli/commands.h"

namespace dtrain::launch {
namespace {

/// Those of `dtrain launch` that say where the ranks run.
std::vector<Option> placement_options() {
  std::vector<Option> options = launch_command().options;
  std::erase_if(options, [](const Option& option) {
    return option.name != "nproc-per-node" && option.name != "env" &&
           !option.group.starts_with("Several nodes");
  });
  for (Option& option : options) {
    if (!option.group.starts_with("Several nodes")) option.group = "Options";
  }
  return options;
}

std::vector<Option> with_shared_options(std::vector<Option> own) {
  own.push_back({"weights", '\0', "best|last",
                 "The best checkpoint's, or the last. Default: best if the run had data.validation "
                 "or train.patience, else last."});
  std::ranges::move(placement_options(), std::back_inserter(own));
  return own;
}

/// Hosts have other working directories, so they are given whole paths.
std::string whole_path(const std::string& flag, const std::string& path) {
  if (path.empty()) throw InputError("a path is empty");
  return strf("--{}={}", flag, fs::absolute(path).lexically_normal().native());
}

void pass_choice(const Given& given, const std::string& name,
                 const std::vector<std::string>& choices, std::vector<std::string>& arguments) {
  const auto value = given.value(name);
  if (!value) return;
  if (std::ranges::count(choices, to_lower(*value)) == 0)
    throw InputError(
        strf("--{} must be one of {}, not {}", name, join(choices, ", "), in_quotes(*value)));
  arguments.push_back(strf("--{}={}", name, to_lower(*value)));
}

/// The operands are the run, perhaps data, and then overrides.
int start_worker(const std::string& command, const Given& given,
                 std::vector<std::string> arguments) {
  const std::string& run = given.operands[0];
  arguments.push_back(whole_path(command, run));
  pass_choice(given, "weights", {"best", "last"}, arguments);
  std::optional<std::string> data;
  std::error_code ignored;
  for (const std::string& word : std::span(given.operands).subspan(1)) {
    if (contains(word, "=") && !fs::exists(word, ignored)) {
      const bool is_path = word.starts_with("data.path=");
      arguments.push_back(is_path
                              ? "data.path=" + config::write_yaml(config::Node::string(fs::absolute(
                                                   config::parse_override(word).value.text)))
                              : word);
    } else if (std::exchange(data, word)) {
      throw given.misuse(in_quotes(word) + " was not expected");
    }
  }
  if (data) arguments.push_back(whole_path("input", *data));
  if (!data && command == "predict") throw given.misuse("the input is missing");

  JobRequest request{.options = load_launch_options(launch_settings(placement_options(), given)),
                     .name = command,
                     .worker_arguments = std::move(arguments)};
  LaunchOptions& options = request.options;
  if (options.nproc_per_node.empty() && !options.has_hosts()) options.nproc_per_node = "1";
  // With several nodes the run need only be on the first, and the ranks say what they lack.
  if (!options.has_hosts() && !given.value("nnodes")) {
    if (!fs::is_directory(run, ignored))
      throw InputError(strf("{} is no run directory; dtrain list shows the runs", in_quotes(run)));
    if (data && !fs::exists(*data, ignored))
      throw InputError(strf("{} does not exist", in_quotes(*data)));
  }
  return start_job(std::move(request));
}

int run_evaluate(const Given& given) {
  std::vector<std::string> passed;
  pass_choice(given, "split", {"test", "validation", "train"}, passed);
  if (given.value("json")) passed.emplace_back("--json");
  return start_worker("evaluate", given, passed);
}

int run_predict(const Given& given) {
  if (!given.value("output")) throw given.misuse("--output is missing");
  return start_worker("predict", given, {whole_path("output", *given.value("output"))});
}

}  // namespace

Subcommand evaluate_command() {
  return {
      .name = "evaluate",
      .summary = "Score the model of a run",
      .synopsis = "[options] RUN [DATA] [key=value ...]",
      .operands = {1, Subcommand::kAnyNumber},
      .options = with_shared_options({{"split", '\0', "test|validation|train",
                                       "The part of the run's own data. Default: test"},
                                      {"json", '\0', "", "Print the figures as one JSON object."}}),
      .description =
          "Score a run's model on its own data, or on DATA: other data of the same format.",
      .examples = R"(
Examples:
  dtrain evaluate runs/flowers
  dtrain evaluate --weights best --nproc-per-node 4 runs/flowers eval.metrics=[f1]
  dtrain evaluate runs/prices last-month.csv
)",
      .body = run_evaluate};
}

Subcommand predict_command() {
  return {.name = "predict",
          .summary = "Write what the model of a run predicts",
          .synopsis = "[options] RUN INPUT --output FILE [key=value ...]",
          .operands = {2, Subcommand::kAnyNumber},
          .options = with_shared_options(
              {{"output", 'o', "FILE", "The CSV file to write. It must be given."}}),
          .description =
              "Write what a run's model predicts for each row of a table or an array, or for each "
              "picture.",
          .examples = R"(
Examples:
  dtrain predict runs/prices new-houses.csv --output prices.csv
  dtrain predict --nproc-per-node 4 runs/flowers photos/ --output names.csv
)",
          .body = run_predict};
}

}  // namespace dtrain::launch
