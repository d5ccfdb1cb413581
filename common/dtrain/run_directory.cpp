#include "dtrain/run_directory.h"

#include <fcntl.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <ctime>

#include <nlohmann/json.hpp>

#include "dtrain/error.h"
#include "dtrain/json.h"
#include "dtrain/random_id.h"
#include "dtrain/text.h"

namespace dtrain {
namespace {

constexpr const char* kTrainingsName = "trainings.jsonl";

[[noreturn]] void refuse_unwritable(const fs::path& root, const std::error_code& error) {
  throw InputError(strf("cannot write in the run directory {}: {}; name another with --run-dir",
                        in_quotes(root.native()), error.message()));
}

[[noreturn]] void refuse_taken(const fs::path& root, const fs::path& file) {
  throw InputError(
      strf("the run directory {} already holds {}, and a run never overwrites another; name a new "
           "directory with --run-dir, or continue this one with --resume",
           in_quotes(root.native()), file.filename().native()));
}

// Unlike flock, a lock of this kind can be looked at without taking it.
flock whole_file_lock() { return {.l_type = F_WRLCK, .l_whence = SEEK_SET}; }

[[noreturn]] void refuse_in_use(const fs::path& root) {
  throw InputError(
      strf("another job is using the run directory {}; wait for it, or end it with dtrain stop",
           in_quotes(root.native())));
}

/// A field of summary.json; null if there is none.
Json in_summary(const RunDirectory& run, const char* field) {
  const Json summary = Json::parse(read_if_present(run.summary()).value_or(""), nullptr, false);
  return summary.contains(field) ? summary[field] : Json();
}

// An evaluation is followed by a checkpoint, and a job that is stopped or succeeds ends with one.
bool should_have_a_checkpoint(const RunDirectory& run, const std::vector<Json>& metrics) {
  const auto is_evaluation = [](const Json& line) {
    const Json split = line.value("split", Json());
    return (split == "test" || split == "validation") && line.value("step", Json()) > 0;
  };
  const auto is_damaged = [](const fs::path& entry) { return entry.extension() == ".damaged"; };
  const Json status = in_summary(run, "status");
  return status == "succeeded" || status == "stopped" ||
         std::ranges::any_of(read_directory(run.checkpoints()), is_damaged) ||
         std::any_of(metrics.begin(), std::prev(metrics.end()), is_evaluation);
}

std::optional<std::string> check_one_model(const RunDirectory& run, bool uses_checkpoints) {
  const std::string name = in_quotes(shown_path(run.root()));
  const bool has_checkpoint =
      std::ranges::any_of(read_directory(run.checkpoints()), [](const fs::path& entry) {
        return entry.filename().native().starts_with("step-") &&
               (!entry.has_extension() || entry.extension() == ".dtrain");
      });
  if (has_checkpoint && uses_checkpoints) return std::nullopt;
  if (has_checkpoint) {
    throw InputError(
        strf("with checkpoint.enabled=false, {} would train again from step 0; add "
             "checkpoint.enabled=true, or start a new run",
             name));
  }
  if (is_present(run.model())) {
    throw InputError(
        strf("{} has a finished model but no checkpoint to go on from; start a new run "
             "with model.weights={}",
             name, shell_quote(shown_path(run.model()))));
  }
  const std::vector<Json> metrics = read_json_lines(run.metrics());
  const Json step = metrics.empty() ? Json(0) : metrics.back().value("step", Json(0));
  if (step == 0) return std::nullopt;
  if (!uses_checkpoints || should_have_a_checkpoint(run, metrics)) {
    throw InputError(
        strf("{} has trained to step {} but has no checkpoint to go on from; bring "
             "back its checkpoints folder, or start a new run",
             name, to_text(step)));
  }
  return strf("{} was cut off at step {}, before its first checkpoint; it repeats those steps",
              name, to_text(step));
}

}  // namespace

fs::path other_place(const fs::path& usual) {
  return fs::path(usual).replace_extension(".dtrain" + usual.extension().native());
}

fs::path own_place(const fs::path& usual) {
  std::error_code ignored;
  return fs::exists(fs::symlink_status(other_place(usual), ignored)) ? other_place(usual) : usual;
}

fs::path RunDirectory::default_path(const std::string& name) {
  const std::time_t now = std::time(nullptr);
  std::tm local{};
  ::localtime_r(&now, &local);
  std::array<char, 32> stamp{};
  const std::size_t length = std::strftime(stamp.data(), stamp.size(), "%Y%m%d-%H%M%S", &local);
  return fs::path("runs") /
         strf("{}-{}", replace_all(name, "/", "_"), std::string_view(stamp.data(), length));
}

RunDirectory RunDirectory::claim(const fs::path& root) {
  RunDirectory run(root);
  std::error_code error;
  fs::create_directories(root, error);
  if (error) refuse_unwritable(root, error);
  for (const auto& file : {run.config(), run.command(), run.metrics(), run.summary(), run.model(),
                           run.checkpoints()}) {
    if (fs::exists(file, error)) refuse_taken(root, file);
    if (error) refuse_unwritable(root, error);
  }
  run.lock(O_EXCL);
  return run;
}

RunDirectory RunDirectory::reclaim(const fs::path& root) {
  RunDirectory run(root);
  // The checkpoints may be all that has been brought back of a run.
  const bool has_only_results =
      is_present(run.checkpoints()) && !is_present(run.summary()) && !is_present(run.command());
  if (!run.holds_a_run() && !has_only_results) return claim(root);
  run.check_can_be_reclaimed();
  run.lock(0);
  return run;
}

void RunDirectory::check_can_be_reclaimed() const {
  if (is_in_use()) refuse_in_use(root_);
  if (const Json version = in_summary(*this, "format_version"); version > kFormatVersion) {
    throw InputError(
        strf("{} has format version {}, and this dtrain knows up to {}; upgrade dtrain",
             in_quotes(root_.native()), to_text(version), kFormatVersion));
  }
}

void RunDirectory::lock(int open_flags) {
  claim_.reset(::open(events().c_str(), O_WRONLY | O_CREAT | O_CLOEXEC | open_flags, 0666));
  if (!claim_ && errno == EEXIST) refuse_taken(root_, events());
  if (!claim_) refuse_unwritable(root_, {errno, std::generic_category()});
  // Some network file systems have no locks, which is no reason not to train.
  flock wanted = whole_file_lock();
  if (::fcntl(claim_.get(), F_OFD_SETLK, &wanted) != 0 && (errno == EAGAIN || errno == EACCES))
    refuse_in_use(root_);
}

bool RunDirectory::holds_a_run() const { return is_present(events()) || is_present(config()); }

bool RunDirectory::holds_results() const {
  return std::ranges::any_of(
      std::array{metrics(), model(), checkpoints(), copies(), fold(1).root()}, is_present);
}

std::optional<std::string> RunDirectory::check_resuming_loses_nothing(bool uses_checkpoints) const {
  std::optional<std::string> note = check_one_model(*this, uses_checkpoints);
  for (const fs::path& entry : read_directory(root_)) {
    const std::string name = entry.filename();
    if (!name.starts_with("fold-") || !to_integer(name.substr(name.find('-') + 1))) continue;
    if (auto of_fold = check_one_model(RunDirectory(entry), uses_checkpoints))
      note = std::move(of_fold);
  }
  return note;
}

bool RunDirectory::is_in_use() const {
  const UniqueFd file(::open(events().c_str(), O_RDONLY | O_CLOEXEC));
  flock found = whole_file_lock();
  return file && ::fcntl(file.get(), F_OFD_GETLK, &found) == 0 && found.l_type != F_UNLCK;
}

// The lock belongs to the file, so a copy under the same name has none.
void RunDirectory::break_claim() const {
  replace_file(events(), read_file(events()), Durability::kPowerLoss);
}

std::vector<RunDirectory::Training> RunDirectory::trainings() const {
  std::vector<Training> all;
  for (const Json& line : read_json_lines(root_ / kTrainingsName)) {
    const auto path_in = [&](const char* field) {
      return (root_ / line[field].get<std::string>() / "").lexically_normal().parent_path();
    };
    if (line.value("folder", Json()).is_string() && line.value("metrics", Json()).is_string())
      all.push_back(
          {path_in("folder"), path_in("metrics"), line.value("is_default", Json()) == true});
  }
  return all;
}

// Paths within the run are relative, so that it can be moved.
void RunDirectory::add_training(const Training& training) const {
  const auto shown = [this](const fs::path& path) {
    const fs::path relative = path.lexically_normal().lexically_relative(root_.lexically_normal());
    return (relative.empty() || *relative.begin() == ".." ? path : relative).native();
  };
  JsonLines(root_ / kTrainingsName)
      .append({{"folder", shown(training.folder)},
               {"metrics", shown(training.metrics)},
               {"is_default", training.is_default}});
}

std::string RunDirectory::read_id() const {
  return std::string(trim(read_if_present(id()).value_or("")));
}

void RunDirectory::make_id() const {
  replace_file(id(), random_id() + '\n', Durability::kPowerLoss);
}

RunDirectory RunDirectory::fold(std::int64_t number) const {
  return RunDirectory(root_ / strf("fold-{}", number));
}

RunDirectory RunDirectory::claim_default(const std::string& name) {
  const fs::path first = default_path(name);
  fs::path root = first;
  std::error_code error;
  for (int suffix = 2; !fs::create_directories(root, error); ++suffix) {
    if (error) refuse_unwritable(root, error);
    root = strf("{}-{}", first.native(), suffix);
  }
  return claim(root);
}

bool is_checkpoint(const fs::path& folder) {
  std::error_code ignored;
  return fs::exists(folder / kManifestName, ignored);
}

fs::path weights_file(const fs::path& path) {
  std::error_code ignored;
  return fs::is_directory(path, ignored) ? RunDirectory(path).model() : path;
}

}  // namespace dtrain
