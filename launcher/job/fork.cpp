#include "launcher/job/fork.h"

#include <fcntl.h>

#include <nlohmann/json.hpp>

#include "dtrain/error.h"
#include "dtrain/json.h"
#include "dtrain/random_id.h"
#include "dtrain/text.h"
#include "runtime/checkpoint/folder.h"
#include "runtime/checkpoint/lock.h"

namespace dtrain::launch {
namespace {

// No file of a checkpoint is ever written twice, so both runs can share it.
void share_checkpoint(const fs::path& checkpoint, const fs::path& folder) {
  const fs::path place = folder / checkpoint.filename();
  for (const auto& [id, file] : runtime::open_checkpoint(checkpoint).files) {
    const fs::path copy = (place / file.path).lexically_normal();
    // A sweep then removes an earlier step's frozen file once nothing needs it.
    if (fs::create_directories(copy.parent_path()) && copy.parent_path() != place)
      open_file(copy.parent_path() / (runtime::kMarkerPrefix + random_id()), O_WRONLY | O_CREAT);
    std::error_code cannot_link;
    fs::create_hard_link(checkpoint / file.path, copy, cannot_link);
    if (cannot_link) fs::copy_file(checkpoint / file.path, copy);
  }
  fs::create_directories(place);
  replace_file(place / kManifestName, read_file(checkpoint / kManifestName),
               Durability::kPowerLoss);
}

}  // namespace

Fork::Fork(const std::string& parent_at_step)
    : parent_(split_at_step(parent_at_step).first),
      source_(parent_at_step, Source::Use::kTraining) {
  const RunDirectory& run = source_.run();
  const fs::path own = source_.checkpoint().parent_path();
  try {
    const runtime::CheckpointInfo info = runtime::open_checkpoint(source_.checkpoint()).info;
    step_ = info.step;
    config_ = info.config;
  } catch (const runtime::DamagedCheckpoint& error) {
    throw InputError(strf("cannot fork from {}: {}", in_quotes(parent_at_step), error.what()));
  }
  std::vector<RunDirectory::Training> all = run.trainings();
  is_listed_ = !all.empty();
  if (own.parent_path().filename().native().starts_with("fold-") && !is_listed_)
    throw InputError("a run with folds cannot be forked");
  if (!is_listed_) all = {{own, own.parent_path(), /*is_default=*/true}};
  for (const RunDirectory::Training& training : all) {
    if (!training.is_default) {
      throw InputError(strf(
          "{} cannot be forked: its program names the folder {}, so the fork would train on in "
          "that. Leave folder= out of a program whose runs you fork",
          in_quotes(parent_), in_quotes(shown_path(training.folder))));
    }
    // A run without a name may have had to begin beside another's checkpoints.
    const bool is_first = trainings_.empty();
    trainings_.emplace_back(training,
                            is_first ? fs::path("checkpoints") : training.folder.filename());
    if (training.folder == own) return;
  }
  throw InputError(strf("{} belongs to none of the run's trainings", in_quotes(shown_path(own))));
}

// The restore drops the metrics of later steps.
void Fork::copy_into(const RunDirectory& run) const {
  for (const auto& [training, name] : trainings_) {
    const fs::path folder = run.root() / name;
    const fs::path metrics = name == trainings_[0].second ? run.root() : folder;
    fs::create_directories(folder);
    if (const fs::path file = RunDirectory(training.metrics).metrics(); is_present(file))
      fs::copy_file(file, RunDirectory(metrics).metrics());
    if (const auto owner = read_if_present(training.folder / runtime::kOwnerName))
      replace_file(folder / runtime::kOwnerName, *owner, Durability::kProcessCrash);
    if (is_listed_) run.add_training({folder, metrics, /*is_default=*/true});
    const auto earlier = runtime::CheckpointFolder(training.folder).list();
    if (name == trainings_.back().second) {
      share_checkpoint(source_.checkpoint(), folder);
    } else if (!earlier.empty()) {
      share_checkpoint(earlier[0].path, folder);
    }
  }
  const std::string parent =
      is_url(parent_) ? parent_ : fs::absolute(parent_).lexically_normal().native();
  replace_file(run.fork(),
               to_text({{"format_version", 1}, {"parent", parent}, {"step", step_}}) + '\n',
               Durability::kPowerLoss);
}

}  // namespace dtrain::launch
