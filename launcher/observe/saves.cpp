#include "launcher/observe/saves.h"

#include <algorithm>
#include <chrono>

#include <nlohmann/json.hpp>

#include "dtrain/json.h"
#include "dtrain/text.h"
#include "runtime/checkpoint/folder.h"

namespace dtrain::launch {
namespace {

std::vector<fs::path> folders_of(const RunDirectory& run) {
  std::vector<fs::path> folders{run.root(), run.checkpoints()};
  for (int fold = 1; is_present(run.fold(fold).root()); ++fold)
    folders.push_back(run.fold(fold).checkpoints());
  for (const RunDirectory::Training& training : run.trainings()) {
    if (training.folder != run.checkpoints().lexically_normal()) folders.push_back(training.folder);
  }
  std::vector<fs::path> all;
  for (const fs::path& folder : folders) {
    for (const fs::path& one : {folder, folder / runtime::kAfterLoopName}) {
      if (fs::is_directory(one)) all.push_back(one.lexically_normal());
    }
  }
  return all;
}

std::string name_in(const RunDirectory& run, const fs::path& folder) {
  const fs::path relative = folder.lexically_relative(run.root().lexically_normal());
  return relative.empty() || *relative.begin() == ".." ? shown_path(folder) : relative.native();
}

void add_saves(const RunDirectory& run, const fs::path& folder, std::vector<Save>& saves) {
  const runtime::CheckpointFolder checkpoints(folder);
  std::vector<runtime::CheckpointFolder::Entry> entries = checkpoints.list();
  const auto best = checkpoints.best();
  std::ranges::reverse(entries);
  for (const auto& [step, path] : entries) {
    try {
      const runtime::Manifest manifest = runtime::read_manifest(path);
      const auto written =
          std::chrono::file_clock::to_sys(fs::last_write_time(path / kManifestName));
      Save save{name_in(run, folder), step,
                std::chrono::duration<double>(written.time_since_epoch()).count()};
      for (const auto& [id, file] : manifest.files) save.bytes += file.bytes;
      save.score = manifest.info.score;
      save.is_kept = is_present(path / runtime::kKeptName);
      save.is_best = best && best->step == step;
      save.path = path;
      saves.push_back(std::move(save));
    } catch (const runtime::DamagedCheckpoint&) {
      continue;  // A running job has just pruned it, or no restore would take it.
    }
  }
}

}  // namespace

std::optional<MirrorState> read_mirror_state(const RunDirectory& run) try {
  const Json fields = parse_shallow(try_read_file(run.mirror()).value_or(""));
  MirrorState state{fields.at("url"), fields.at("is_failing")};
  for (const Json& one : fields.at("checkpoints")) {
    const std::string folder = one.at("folder");
    Save save{folder.substr(folder.find('/') + 1), one.at("step"), one.at("time"), one.at("bytes")};
    if (const Json& score = one.at("score"); !score.is_null())
      save.score = {score.at("name"), score.at("value"), score.at("lower_is_better")};
    save.is_kept = one.at("is_kept");
    save.is_mirrored = true;
    state.saves.push_back(std::move(save));
  }
  std::ranges::stable_sort(state.saves, {}, &Save::time);
  return state;
} catch (const Json::exception&) {
  return std::nullopt;
}

std::vector<Save> list_saves(const RunDirectory& run) {
  std::vector<Save> saves;
  for (const fs::path& folder : folders_of(run)) add_saves(run, folder, saves);
  for (const Save& mirrored : read_mirror_state(run).value_or(MirrorState{}).saves) {
    const auto is_beside = [&](const Save& one) { return one.folder == mirrored.folder; };
    auto place = std::ranges::find_if(saves, is_beside);
    while (place != saves.end() && is_beside(*place) && place->step < mirrored.step) ++place;
    if (place != saves.end() && is_beside(*place) && place->step == mirrored.step) {
      place->is_mirrored = true;
      place->time = std::min(place->time, mirrored.time);
    } else {
      saves.insert(place, mirrored);
    }
  }
  return saves;
}

}  // namespace dtrain::launch
