// `dtrain checkpoints` and `dtrain export`.
#include <algorithm>
#include <array>

#include <nlohmann/json.hpp>

#include "dtrain/clock.h"
#include "dtrain/error.h"
#include "dtrain/json.h"
#include "dtrain/text.h"
#include "launcher/cli/commands.h"
#include "launcher/mirror/mirror_process.h"
#include "launcher/mirror/source.h"
#include "launcher/observe/saves.h"
#include "launcher/observe/table.h"
#include "launcher/track/weights.h"
#include "runtime/checkpoint/manifest.h"

namespace dtrain::launch {
namespace {

std::string to_json_line(const Save& save, const std::string& mirror) {
  const Json score =
      save.score ? Json{{"name", save.score->name}, {"value", save.score->value}} : Json();
  return to_text({{"step", save.step},
                  {"time", save.time},
                  {"bytes", save.bytes},
                  {"score", score},
                  {"is_best", save.is_best},
                  {"is_kept", save.is_kept},
                  {"folder", save.folder},
                  {"path", save.path.empty() ? Json() : Json(save.path.native())},
                  {"mirror", save.is_mirrored ? Json(mirror) : Json()}}) +
         '\n';
}

std::string to_table(const std::vector<Save>& saves) {
  Table rows{{"STEP", "AGE", "SIZE", "SCORE", "PLACE"}};
  for (const Save& save : saves) {
    std::vector<std::string> notes{save.path.empty() ? "only in the mirror"
                                                     : shown_path(save.path)};
    if (save.is_mirrored && !save.path.empty()) notes.emplace_back("mirrored");
    if (save.is_best) notes.emplace_back("best");
    if (save.is_kept) notes.emplace_back("kept for good");
    rows.push_back(
        {std::to_string(save.step),
         format_seconds(std::round(std::max(epoch_seconds() - save.time, 0.0))),
         strf("{:.1f} MB", static_cast<double>(save.bytes) / 1e6),
         save.score ? strf("{} {:.4g}", printable(save.score->name), save.score->value) : "-",
         join(notes, ", ")});
  }
  return aligned(rows, ">>><");
}

int run_checkpoints(const Given& given) {
  const std::string& place = given.operands[0];
  std::optional<ScratchFolder> fetched;
  if (is_url(place)) {
    fetch_from_mirror(place, fetched.emplace("fetched").path(), "list");
  } else if (!fs::is_directory(place)) {
    throw InputError(strf("{} holds no run; `dtrain list` shows your runs", in_quotes(place)));
  }
  const RunDirectory run(fetched ? fetched->path() : fs::path(place));
  const std::vector<Save> saves = list_saves(run);
  if (saves.empty()) warn(in_quotes(place) + " has no checkpoints");
  if (!given.value("json")) return print(saves.empty() ? "" : to_table(saves));
  const std::string mirror = read_mirror_state(run).value_or(MirrorState{}).url;
  std::string lines;
  for (const Save& save : saves) lines += to_json_line(save, mirror);
  return print(lines);
}

int run_export(const Given& given) {
  const fs::path output = given.value("output").value_or("");
  if (output.empty()) throw given.misuse("name the place with --output");
  refuse_url(output, "the output");
  const Source source(given.operands[0], Source::Use::kReading);
  try {
    Weights weights(source.checkpoint(), given.value("only").value_or(""));
    if (weights.is_empty())
      throw InputError(strf("{} has no module", in_quotes(shown_path(source.checkpoint()))));
    for (const fs::path& file : weights.write_for_user(output))
      print(printable(file.native()) + '\n');
  } catch (const runtime::DamagedCheckpoint& error) {
    throw InputError(
        strf("{} is damaged: {}", in_quotes(shown_path(source.checkpoint())), error.what()));
  }
  return EXIT_SUCCESS;
}

}  // namespace

Subcommand checkpoints_command() {
  return {.name = "checkpoints",
          .summary = "List a run's checkpoints, here and in its mirror",
          .synopsis = "[--json] RUN | URL",
          .operands = {1, 1},
          .options = {{.name = "json", .help = "Print an object per line."}},
          .examples = "\nExample:\n  dtrain checkpoints runs/fashion-20260101-120000\n",
          .body = run_checkpoints};
}

Subcommand export_command() {
  return {
      .name = "export",
      .summary = "Write a checkpoint's weights as safetensors, or for from_pretrained",
      .synopsis = "RUN[@STEP|@best] --output PATH",
      .operands = {1, 1},
      .options = {{"output", 'o', "PATH", "The file or folder to make."},
                  {"only", '\0', "NAME", "The tracked module to write, where there are several."}},
      .examples = R"(
For a model of Transformers or PEFT, PATH becomes a folder that from_pretrained loads, unless it
ends in .safetensors.

Examples:
  dtrain export runs/tuned --output adapter
  dtrain export s3://bucket/run@2000 --output model.safetensors
)",
      .body = run_export};
}

}  // namespace dtrain::launch
