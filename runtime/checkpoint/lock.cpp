#include "runtime/checkpoint/lock.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <condition_variable>

#include "dtrain/heartbeat.h"
#include "dtrain/random_id.h"
#include "dtrain/text.h"
#include "runtime/checkpoint/checksum.h"

namespace dtrain::runtime {
namespace {

constexpr std::string_view kLockPrefix = ".dtrain-lock-";

/// The parts of a lock's name. `place` is there so that a copy of a folder is not locked.
enum LockField { kLaunch, kAttempt, kMachine, kPlace, kKeeper, kProcess, kRandom, kLockFields };

std::string short_digest(std::string_view text) { return strf("{:08x}", crc32_of(text)); }

/// The same for all processes that see each other's ids.
std::string this_machine() {
  std::error_code ignored;
  return short_digest(try_read_file("/proc/sys/kernel/random/boot_id").value_or("") +
                      fs::read_symlink("/proc/self/ns/pid", ignored).native());
}

/// An id with the process's time of birth, since ids are used again. Empty if it has ended.
std::string name_of_process(std::int64_t pid) {
  constexpr std::size_t kStartTime = 20;
  const std::string status = try_read_file(strf("/proc/{}/stat", pid)).value_or("");
  const auto fields = split(status.substr(status.rfind(')') + 1), ' ');
  return fields.size() > kStartTime && fields[1] != "Z" ? strf("{}.{}", pid, fields[kStartTime])
                                                        : "";
}

bool lives(const std::string& process) {
  return name_of_process(to_integer(process.substr(0, process.find('.'))).value_or(0)) == process;
}

std::vector<std::string> fields_of_lock(const fs::path& file) {
  const std::string name = file.filename();
  if (!name.starts_with(kLockPrefix)) return {};
  std::vector<std::string> fields = split(name.substr(kLockPrefix.size()), '-');
  return fields.size() == kLockFields ? fields : std::vector<std::string>();
}

bool is_in_the_way(const fs::path& other, const fs::path& own) {
  const std::vector<std::string> theirs = fields_of_lock(other);
  const std::vector<std::string> ours = fields_of_lock(own);
  if (theirs.empty()) return false;
  const bool is_same_launch = theirs[kLaunch] == ours[kLaunch];
  // The launcher starts an attempt only when the last one can no longer write.
  if (is_same_launch && theirs[kAttempt] != ours[kAttempt]) return false;
  if (theirs[kMachine] != ours[kMachine]) return has_heartbeat(other);
  return theirs[kPlace] == ours[kPlace] && theirs[kProcess] != ours[kProcess] &&
         (lives(theirs[kProcess]) || (!is_same_launch && lives(theirs[kKeeper])));
}

}  // namespace

std::string unique_name_of(int pid) { return strf("{}.{}", this_machine(), name_of_process(pid)); }

bool is_taken_away(const fs::path& file, const std::string& launch) {
  if (std::error_code ignored; file.empty() || fs::exists(file, ignored)) return false;
  const std::optional<std::string> owner = try_read_file(file.parent_path() / kOwnerName);
  return owner && !contains(*owner, strf("\"{}\"", launch));
}

LockResult lock_folder(const fs::path& folder, const LockHolder& holder) {
  std::error_code ignored;
  fs::create_directories(folder, ignored);
  struct stat place{};
  ::stat(folder.c_str(), &place);
  const fs::path own =
      folder / strf("{}{}-{}-{}-{}-{}-{}-{}", kLockPrefix, short_digest(holder.launch),
                    holder.attempt, this_machine(), place.st_ino, name_of_process(holder.keeper),
                    name_of_process(::getpid()), random_id().substr(8));
  // Two that come at once both back off, so each tries again after a time of its own.
  for (int tries = 0; tries < 3; ++tries) {
    if (tries > 0)
      std::this_thread::sleep_for(std::chrono::milliseconds(crc32_of(random_id()) % 50));
    if (!UniqueFd(::open(own.c_str(), O_WRONLY | O_CREAT | O_CLOEXEC, 0666))) return {};
    if (std::ranges::none_of(list_directory(folder),
                             [&](const fs::path& other) { return is_in_the_way(other, own); }))
      return {.file = own};
    fs::remove(own, ignored);
  }
  return {.is_busy = true};
}

void remove_dead_locks(const fs::path& file) {
  const std::vector<std::string> ours = fields_of_lock(file);
  for (const fs::path& other :
       ours.empty() ? std::vector<fs::path>() : list_directory(file.parent_path())) {
    const std::vector<std::string> theirs = fields_of_lock(other);
    std::error_code ignored;
    if (!theirs.empty() && theirs[kProcess] != ours[kProcess]) fs::remove(other, ignored);
  }
}

// The thread is never waited for, since a disk that hangs must not hold up its owner.
HeldLock::HeldLock(fs::path file) : file_(std::move(file)) {
  std::thread([path = file_, stop = stop_.get_token()] {
    std::mutex mutex;
    std::unique_lock lock(mutex);
    for (std::condition_variable_any sleep;
         !sleep.wait_for(lock, stop, kBetweenHeartbeats, [&] { return stop.stop_requested(); });)
      beat(path);
  }).detach();
}

HeldLock::~HeldLock() {
  stop_.request_stop();
  std::error_code ignored;
  fs::remove(file_, ignored);
}

}  // namespace dtrain::runtime
