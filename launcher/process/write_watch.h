#pragma once

#include <sys/types.h>

#include <cstdint>
#include <map>
#include <set>
#include <string>
#include <vector>

#include "launcher/clock.h"

namespace dtrain::launch {

/// What a process and those below it have done since they were last looked at.
enum class Work { kNone, kWroteEarlier, kComputes, kWrites };

struct Seen {
  Work work = Work::kNone;
  Duration nap{};  ///< The longest that one of them has yet to sleep, if that is a short time.
};

/// Tells from /proc whether processes are still writing, to a file or to the network. It touches
/// none of their files, since a disk may hang.
class WriteWatch {
 public:
  /// The first look at a process only shows whether it has ever written.
  std::map<pid_t, Seen> look(const std::vector<pid_t>& roots);

 private:
  struct Sample {
    std::int64_t bytes = 0;
    std::int64_t calls = 0;
    std::int64_t dirtied = 0;
    std::int64_t sent = 0;
    std::int64_t cpu_ticks = 0;
    bool waits_for_disk = false;
    /// The open files that are written from their start, and not logs, with how far they have got.
    std::map<std::string, std::int64_t> positions;
    std::set<std::string> unfinished;  ///< Those of them that have been seen to grow.
  };
  using BytesBySocket = std::map<std::string, std::int64_t>;

  static Sample sample(pid_t pid, const BytesBySocket& sent);
  static Work compare(Sample& now, const Sample& before);

  std::map<pid_t, Sample> samples_;
};

}  // namespace dtrain::launch
