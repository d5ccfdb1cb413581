#include "runtime/session/claim.h"

#include <unistd.h>

#include <algorithm>
#include <mutex>
#include <set>

#include "dtrain/error.h"
#include "dtrain/log/metrics_file.h"
#include "dtrain/random_id.h"
#include "dtrain/run_directory.h"
#include "dtrain/text.h"
#include "runtime/checkpoint/folder.h"
#include "runtime/checkpoint/lock.h"
#include "runtime/ipc/fields.h"
#include "runtime/rank/environment.h"

namespace dtrain::runtime {
namespace {

constexpr int kOwnerFormatVersion = 1;

// Trainers on several threads may claim at once.
std::mutex claims_mutex;
std::set<fs::path> used_folders;
int trainings_made = 0;
fs::path lone_metrics;  // where this process has logged before it had a training

std::string variable(const char* name) { return value_of(current_environment(), name); }

std::optional<Owner> read_owner(const fs::path& folder) {
  const Json fields = parse_shallow(try_read_file(folder / kOwnerName).value_or(""));
  if (fields.contains("format_version") && fields["format_version"] > kOwnerFormatVersion)
    throw InputError(
        strf("{} is from a later dtrain; upgrade dtrain", in_quotes(shown_path(folder))));
  // One that is damaged counts as a folder of an earlier release.
  const std::optional<Owner> owner = read_record<Owner>(fields);
  return owner && read_record<Launch>(fields["launch"]) ? owner : std::nullopt;
}

/// `first` is a default folder. The second is beside it, with "-2" after its name.
fs::path numbered(const fs::path& first, std::int64_t number) {
  return number == 1 ? first : fs::path(strf("{}-{}", first.native(), number));
}

std::int64_t last_number_beside(const fs::path& first,
                                const std::map<std::string, Owner>& remembered) {
  std::vector<fs::path> entries = list_directory(first.parent_path());
  for (const auto& entry : remembered) entries.emplace_back(entry.first);
  std::int64_t last = 1;
  const std::string prefix = first.native() + "-";
  for (const fs::path& entry : entries) {
    if (!entry.native().starts_with(prefix)) continue;
    // The user's own may be named after a date.
    const std::int64_t number = to_integer(entry.native().substr(prefix.size())).value_or(0);
    if (number <= std::ssize(entries) + 1000) last = std::max(last, number);
  }
  return last;
}

std::optional<Owner> owner_of(const fs::path& folder, const ClaimRequest& request) {
  std::optional<Owner> owner = read_owner(folder);
  const auto known = request.remembered.find(folder);
  if (known == request.remembered.end()) return owner;
  const Launch& latest = known->second.launch;
  const bool is_current =
      owner && owner->launch.id == latest.id && owner->launch.attempt >= latest.attempt;
  return is_current ? owner : known->second;
}

Candidate look_at(const fs::path& folder, bool is_first, const ClaimRequest& request) {
  Candidate found{.owner = owner_of(folder, request), .is_used = used_folders.contains(folder)};
  // A copy that the user has made is not that training's folder.
  if (found.owner && !is_first && found.owner->folder_name != folder.filename()) return {};
  std::error_code ignored;
  if (!fs::is_directory(folder, ignored) && fs::exists(folder, ignored)) return {};
  try {
    const auto checkpoints = CheckpointFolder(folder).list();
    if (found.owner) {
      const RunDirectory logs(found.owner->logs_beside ? folder.parent_path() : folder);
      found.is_vacant = checkpoints.empty() && !is_present(logs.metrics()) &&
                        found.owner->launch.id != current_launch().id;
    } else if (checkpoints.empty()) {
      found.is_vacant = is_first || fs::is_empty(folder, ignored) || !is_present(folder);
    } else {
      found.is_adoptable = is_first;
    }
  } catch (const std::system_error&) {
    found.is_adoptable = is_first && !found.owner;  // the restore says what is wrong
  }
  return found;
}

[[noreturn]] void refuse_busy(const fs::path& folder) {
  throw InputError(
      strf("another job is writing checkpoints to {}; wait for it or stop it, or give this one a "
           "--run-dir or a folder of its own",
           in_quotes(shown_path(folder))));
}

}  // namespace

Launch current_launch() {
  const auto attempt =
      static_cast<int>(to_integer(variable("TORCHELASTIC_RESTART_COUNT")).value_or(0));
  if (const auto parts = split(variable(kLaunchVariable), ':'); parts.size() == 2)
    return {parts[0], attempt, parts[1]};
  // torchrun's agent outlives its attempts.
  const bool has_torchrun = !variable("TORCHELASTIC_RUN_ID").empty();
  return {unique_name_of(has_torchrun ? ::getppid() : ::getpid()), attempt};
}

fs::path default_folder() {
  const std::string run = variable(kUnnamedRunVariable).empty() ? variable(kRunDirVariable) : "";
  return RunDirectory(run.empty() ? "." : run).checkpoints().lexically_normal();
}

FolderClaim::FolderClaim(const ClaimRequest& request)
    : keeper_(request.keeper), is_default_(request.folder.empty()) {
  const std::scoped_lock lock(claims_mutex);
  claim_.owner = {request.training, current_launch()};
  claim_.owner.training.number = trainings_made++;
  if (is_default_) {
    choose_default(request);
  } else {
    claim_.folder = (fs::absolute(request.folder) / "").lexically_normal().parent_path();
    claim_.last_owner = owner_of(claim_.folder, request);
    this->lock();
  }
  claim_.owner.folder_name = claim_.folder.filename();
  if (request.has_metrics) choose_metrics();
  used_folders.insert(claim_.folder);
}

void FolderClaim::choose_default(const ClaimRequest& request) {
  const std::string run = variable(kRunDirVariable);
  const auto listed =
      run.empty() ? std::vector<RunDirectory::Training>() : RunDirectory(run).trainings();
  // A run that had no name when it began has its checkpoints where it was started.
  const auto earlier = std::ranges::find(listed, true, &RunDirectory::Training::is_default);
  const fs::path first =
      earlier == listed.end() ? default_folder() : earlier->folder.parent_path() / "checkpoints";
  const bool is_in_run =
      !run.empty() && first == RunDirectory(run).checkpoints().lexically_normal();

  std::vector<Candidate> candidates;
  for (auto number = 1, last = static_cast<int>(last_number_beside(first, request.remembered));
       number <= last; ++number) {
    const fs::path folder = numbered(first, number);
    Candidate& found = candidates.emplace_back(look_at(folder, number == 1, request));
    found.is_of_this_run =
        is_in_run || std::ranges::count(listed, folder, &RunDirectory::Training::folder) > 0;
    if (found.is_adoptable && !found.is_used && !found.is_of_this_run)
      found.is_adoptable = request.fits(folder);
  }
  const Training& training = claim_.owner.training;
  Choice choice;
  do {
    choice = choose_folder(training, claim_.owner.launch, candidates);
    claim_.folder = numbered(first, static_cast<std::int64_t>(choice.index) + 1);
    if (choice.kind == Choice::Kind::kBusy) refuse_busy(claim_.folder);
    if (choice.kind == Choice::Kind::kAmbiguous) {
      throw InputError(
          strf("this training cannot be told apart from others that the program has made at the "
               "same place, such as that in {}; give each Checkpointer its own with folder=",
               in_quotes(shown_path(claim_.folder))));
    }
    candidates.resize(std::max(candidates.size(), choice.index + 1));
    candidates[choice.index].is_busy = true;
  } while (!try_lock());

  if (choice.kind == Choice::Kind::kGoOn) {
    // Nothing is known of the first owner of an adopted folder, but it logged beside the folder.
    claim_.last_owner = candidates[choice.index].owner.value_or(Owner{.logs_beside = true});
  } else if (choice.index > 0 && candidates[0].is_used) {
    note_ = strf("this training has a folder of its own, {}", in_quotes(shown_path(claim_.folder)));
  } else if (choice.index > 0) {
    const auto& other = candidates[0].owner;
    note_ = strf(
        "{} holds a training with {}, so this one starts afresh in {}; to continue that one, "
        "run it as before, or give the Checkpointer folder={}",
        in_quotes(shown_path(first)),
        other ? describe_difference(training, other->training) : "other state",
        in_quotes(shown_path(claim_.folder)), in_quotes(shown_path(first)));
    if (std::error_code ignored; !fs::is_directory(first, ignored))
      note_ = strf("{} is a file, so the checkpoints go to {}", in_quotes(shown_path(first)),
                   in_quotes(shown_path(claim_.folder)));
  }
}

// A run's metrics.jsonl, or that of the working directory, belongs to the first training there.
void FolderClaim::choose_metrics() {
  const bool is_first = is_default_ && claim_.folder.filename() == "checkpoints";
  claim_.metrics = claim_.folder;
  if (const std::string run = variable(kRunDirVariable); !run.empty()) {
    const RunDirectory directory(run);
    const auto listed = directory.trainings();
    const auto own = std::ranges::find(listed, claim_.folder, &RunDirectory::Training::folder);
    is_listed_ = own != listed.end();
    const bool may_be_first = is_first || !is_default_ || !variable(kUnnamedRunVariable).empty();
    if (is_listed_ || (listed.empty() && may_be_first))
      claim_.metrics = is_listed_ ? own->metrics : directory.root();
    return;
  }
  if (!is_first) return;
  const fs::path beside = claim_.folder.parent_path();
  claim_.owner.logs_beside = claim_.last_owner
                                 ? claim_.last_owner->logs_beside
                                 : beside == lone_metrics || !detail::has_own_metrics(beside);
  if (claim_.owner.logs_beside) {
    claim_.metrics = beside;
  } else if (!claim_.last_owner) {
    note_ = strf("{} has the metrics of another run, so this one's go to {}",
                 in_quotes(shown_path(RunDirectory(beside).metrics())),
                 in_quotes(shown_path(claim_.folder)));
  }
}

FolderClaim::~FolderClaim() {
  unlock();
  if (is_recorded_) return;
  offer_again();
  if (has_made_folder_) ::rmdir(claim_.folder.c_str());
}

bool FolderClaim::try_lock() {
  std::error_code ignored;
  has_made_folder_ = !fs::exists(claim_.folder, ignored);
  const Launch& launch = claim_.owner.launch;
  const LockResult result = lock_folder(claim_.folder, {launch.id, launch.attempt, keeper_});
  lock_ = result.file;
  return !result.is_busy;
}

const fs::path& FolderClaim::lock() {
  if (lock_.empty() && !try_lock()) refuse_busy(claim_.folder);
  return lock_;
}

void FolderClaim::unlock() {
  std::error_code ignored;
  if (!lock_.empty()) fs::remove(std::exchange(lock_, {}), ignored);
}

// A job that is refused takes back a folder that it has made, which must be empty for that.
void FolderClaim::leave_lock() {
  if (is_recorded_ || !has_made_folder_) lock_.clear();
}

void FolderClaim::record(const Owner& owner) {
  const bool is_first = !std::exchange(is_recorded_, true);
  if (is_first) remove_dead_locks(lock_);
  if (!note_.empty()) tell_user(std::exchange(note_, ""));
  try {
    // A folder that lost its owner in a power cut would be adopted by any training that fits.
    const bool is_new = is_first && !claim_.last_owner;
    Json fields{{"format_version", kOwnerFormatVersion}};
    fields.update(json_of(owner));
    replace_file(claim_.folder / kOwnerName, to_text(fields, 2) + '\n',
                 is_new ? Durability::kPowerLoss : Durability::kProcessCrash);
    if (!std::exchange(is_listed_, true))
      RunDirectory(variable(kRunDirVariable))
          .add_training({claim_.folder, claim_.metrics, is_default_});
  } catch (const std::system_error&) {
    return;
  }
}

void FolderClaim::offer_again() const {
  const std::scoped_lock lock(claims_mutex);
  used_folders.erase(claim_.folder);
}

fs::path folder_for_lone_metrics(const std::string& command) {
  if (std::string run = variable(kRunDirVariable); !run.empty()) return run;
  const fs::path here = fs::current_path();
  const std::optional<Owner> owner = read_owner(default_folder());
  if (!owner || !owner->logs_beside || owner->training.command == command ||
      !detail::has_own_metrics(here))
    return lone_metrics = here;
  const fs::path own = here / strf("metrics-{}", command.substr(0, 8));
  tell_user(strf("the metrics in this folder are another command's, so these go to {}",
                 in_quotes(shown_path(own))));
  return own;
}

void tell_user(const std::string& line) {
  std::ignore = write_all(STDERR_FILENO, strf("dtrain: {}\n", line));
}

}  // namespace dtrain::runtime
