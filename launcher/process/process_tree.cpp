#include "launcher/process/process_tree.h"

#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>

#include "dtrain/files.h"
#include "dtrain/text.h"
#include "launcher/plan/machine.h"

namespace dtrain::launch {
namespace {

pid_t to_pid(std::string_view text) { return static_cast<pid_t>(to_integer(text).value_or(0)); }

std::vector<pid_t> scan_for_children(pid_t parent) {
  std::vector<pid_t> children;
  for (const fs::path& entry : list_directory("/proc")) {
    const pid_t pid = to_pid(entry.filename().native());
    const auto status = pid > 0 ? status_of(pid) : std::nullopt;
    if (status && status->parent == parent) children.push_back(pid);
  }
  return children;
}

std::int64_t bytes_in_status(pid_t pid, const char* label) {
  return number_after(try_read_file(strf("/proc/{}/status", pid)).value_or(""), label) << 10;
}

std::optional<ProcessStatus> read_status(const std::string& file) {
  // "pid (name) state parent group session ...", where the name may hold anything.
  const std::string text = try_read_file(file).value_or("");
  const std::size_t open = text.find('(');
  const std::size_t close = text.rfind(')');
  if (close == std::string::npos) return std::nullopt;
  const auto fields = split(trim(std::string_view(text).substr(close + 1)), ' ');
  if (fields.size() < 15) return std::nullopt;
  std::int64_t cpu_ticks = 0;  // user and system time, its own and its reaped children's
  for (std::size_t field = 11; field < 15; ++field)
    cpu_ticks += to_integer(fields[field]).value_or(0);
  return ProcessStatus{.name = text.substr(open + 1, close - open - 1),
                       .state = fields[0][0],
                       .parent = to_pid(fields[1]),
                       .group = to_pid(fields[2]),
                       .cpu_ticks = cpu_ticks};
}

}  // namespace

std::optional<ProcessStatus> status_of(pid_t pid) {
  return read_status(strf("/proc/{}/stat", pid));
}

std::optional<ProcessStatus> main_thread_status_of(pid_t pid) {
  return read_status(strf("/proc/{0}/task/{0}/stat", pid));
}

bool has_thread_in_state(pid_t pid, char state) {
  return std::ranges::any_of(list_directory(strf("/proc/{}/task", pid)), [&](const fs::path& one) {
    return read_status(one / "stat").value_or(ProcessStatus{}).state == state;
  });
}

std::vector<pid_t> children_of(pid_t pid) {
  static const bool kKernelListsChildren = ::access("/proc/thread-self/children", R_OK) == 0;
  if (!kKernelListsChildren) return scan_for_children(pid);
  std::vector<pid_t> children;
  for (const fs::path& thread : list_directory(strf("/proc/{}/task", pid))) {
    for (const auto& word : split(try_read_file(thread / "children").value_or(""), ' ')) {
      if (to_pid(word) > 0) children.push_back(to_pid(word));
    }
  }
  return children;
}

std::vector<pid_t> with_descendants(std::vector<pid_t> roots) {
  for (std::size_t next = 0; next < roots.size(); ++next) {
    const std::vector<pid_t> children = children_of(roots[next]);
    roots.insert(roots.end(), children.begin(), children.end());
  }
  return roots;
}

bool handles_signal(pid_t pid, int signal) {
  const std::string status = try_read_file(strf("/proc/{}/status", pid)).value_or("");
  const auto has = [&](std::string_view mask, int number) {
    const std::size_t at = status.find(strf("\n{}:", mask));
    if (at == std::string::npos) return false;
    const std::uint64_t bits = std::strtoull(status.c_str() + at + mask.size() + 2, nullptr, 16);
    return ((bits >> (number - 1)) & 1) != 0;
  };
  // A program that uses signalfd or sigwait blocks the signal, except during sigwait itself. The C
  // library blocks all signals, even SIGSEGV, for a moment when it starts a thread or a process.
  return has("SigCgt", signal) || (has("SigBlk", signal) && !has("SigBlk", SIGSEGV)) ||
         contains(try_read_file(strf("/proc/{}/wchan", pid)).value_or(""), "sigtimedwait");
}

std::vector<pid_t> outermost_pythons(pid_t root) {
  std::vector<pid_t> pythons;
  for (std::vector<pid_t> unseen{root}; !unseen.empty();) {
    const pid_t pid = unseen.back();
    unseen.pop_back();
    std::error_code gone;
    if (fs::read_symlink(strf("/proc/{}/exe", pid), gone)
            .filename()
            .native()
            .starts_with("python")) {
      pythons.push_back(pid);
    } else {
      std::ranges::copy(children_of(pid), std::back_inserter(unseen));
    }
  }
  return pythons;
}

bool is_loader_worker(pid_t pid) {
  return status_of(pid).value_or(ProcessStatus{}).name == "pt_data_worker";
}

std::int64_t resident_bytes(pid_t pid) { return bytes_in_status(pid, "VmRSS:"); }

std::int64_t anonymous_bytes(pid_t pid) { return bytes_in_status(pid, "RssAnon:"); }

bool is_unreaped_child(pid_t pid) {
  siginfo_t ignored{};
  return ::waitid(P_PID, static_cast<id_t>(pid), &ignored, WEXITED | WNOHANG | WNOWAIT) == 0;
}

void kill_child(pid_t child) {
  ::kill(-child, SIGKILL);
  ::kill(child, SIGKILL);
}

int end_child(pid_t child) {
  int status = 0;
  if (child != 0) kill_child(child);
  if (child != 0) ::waitpid(child, &status, 0);
  return status;
}

}  // namespace dtrain::launch
