#pragma once

#include <sys/wait.h>

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

// What /proc says about processes.
namespace dtrain::launch {

struct ProcessStatus {
  std::string name;
  char state = '?';
  pid_t parent = 0;
  pid_t group = 0;
  std::int64_t cpu_ticks = 0;  ///< Hundredths of a second.
};

/// Nothing if the process is gone.
std::optional<ProcessStatus> status_of(pid_t pid);

/// The same, with the CPU time of only the first of its threads.
std::optional<ProcessStatus> main_thread_status_of(pid_t pid);

bool has_thread_in_state(pid_t pid, char state);

std::vector<pid_t> children_of(pid_t pid);

/// `roots` and everything below them.
std::vector<pid_t> with_descendants(std::vector<pid_t> roots);

/// Whether the process catches `signal` or waits for it, rather than ignoring it or dying of it.
bool handles_signal(pid_t pid, int signal);

/// `root` if it is a Python, and else the Pythons below it that no other Python has started.
std::vector<pid_t> outermost_pythons(pid_t root);

/// Whether it is a worker of a PyTorch DataLoader.
bool is_loader_worker(pid_t pid);

/// Counts a page that several processes share, as forked ones do, for each of them.
std::int64_t resident_bytes(pid_t pid);

/// The part of that which is no file's or shared memory's, and so is the process's own cost.
std::int64_t anonymous_bytes(pid_t pid);

bool is_unreaped_child(pid_t pid);

/// Kills a child of this process, and the group that it leads. Until the child is reaped neither
/// number can be reused, so this cannot hit a stranger.
void kill_child(pid_t child);

/// Also waits for it, and returns its wait status. A `child` of 0 stands for none.
int end_child(pid_t child);

/// As a shell would report that wait status.
inline int shell_status(int wait_status) {
  return WIFEXITED(wait_status) ? WEXITSTATUS(wait_status) : 128 + WTERMSIG(wait_status);
}

}  // namespace dtrain::launch
