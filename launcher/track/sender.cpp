#include "launcher/track/sender.h"

#include <fcntl.h>
#include <poll.h>
#include <sys/file.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <set>

#include <nlohmann/json.hpp>

#include "dtrain/error.h"
#include "dtrain/random_id.h"
#include "dtrain/text.h"
#include "launcher/agent/python_support.h"
#include "launcher/clock.h"
#include "launcher/plan/programs.h"
#include "launcher/plan/tracking.h"
#include "launcher/process/process_tree.h"
#include "launcher/process/spawn.h"
#include "launcher/track/run_description.h"
#include "runtime/ipc/descriptor_passing.h"

namespace dtrain::launch {
namespace {

using namespace std::chrono_literals;

constexpr Duration kLongestSilence = 20s;
// A job that has ended still holds its machines.
constexpr Duration kLongestAfterJob = 60s;
constexpr Duration kLongestBackoff = 30s;

UniqueFd lock_for_sending(const RunDirectory& run, const std::string& tracker) try {
  fs::create_directories(run.tracking());
  UniqueFd lock = open_file(run.tracking() / (tracker + ".sending"), O_RDWR | O_CREAT);
  if (::flock(lock.get(), LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK)
    throw InputError(
        strf("{} is being sent to {} already", in_quotes(shown_path(run.root())), tracker));
  if (!is_present(run.id())) replace_file(run.id(), random_id() + '\n', Durability::kPowerLoss);
  return lock;
} catch (const std::system_error& error) {
  throw InputError(
      strf("{}; the run must note what has been sent, so track a copy that you can write to",
           error.what()));
}

// An SDK's helpers may leave its session, and are then ours as orphans.
void kill_descendants() {
  for (std::vector<pid_t> children; !(children = children_of(::getpid())).empty();) {
    for (const pid_t child : children) {
      kill_child(child);
      ::waitpid(child, nullptr, 0);
    }
  }
}

/// One Python after another asks it what to send. A fresh one follows a failure, since an SDK that
/// has failed is in no known state. launcher/python/_dtrain/trackers/sender.py is the other end.
class Sender {
 public:
  Sender(const RunDirectory& run, const SendOptions& options)
      : run_(run),
        options_(options),
        lock_(lock_for_sending(run, options.tracker)),
        description_(run, machine_.environment),
        scratch_(run.tracking() / (options.tracker + "-weights") / run.model().filename()) {}

  ~Sender() {
    kill_descendants();
    std::error_code ignored;
    fs::remove_all(scratch_.parent_path(), ignored);
  }
  Sender(const Sender&) = delete;
  Sender& operator=(const Sender&) = delete;

  bool send() {
    for (Duration backoff = 1s;; backoff = std::min(2 * backoff, kLongestBackoff)) {
      const Outcome outcome = run_python();
      kill_descendants();
      if (outcome == Outcome::kSent) return true;
      if (outcome == Outcome::kFailed && is_over()) break;
      if (outcome == Outcome::kFailed) warn_once();
      const Time retry_at = outcome == Outcome::kFailed ? Clock::now() + backoff : kNever;
      while (Clock::now() < retry_at && !is_over()) wait_for(-1);
    }
    const std::string advice =
        advice_to_send_the_rest(run_.root(), options_.tracker, options_.sends_weights);
    const bool is_known = has_warned_ && has_launcher();
    options_.say(is_known
                     ? advice
                     : strf("{}cannot send the run to {}: {}; {}",
                            has_launcher() ? "warning: " : "", options_.tracker, problem_, advice));
    return false;
  }

 private:
  enum class Outcome { kSent, kFailed, kLeftToScript };

  bool has_launcher() const { return options_.lifeline >= 0; }

  bool is_over() {
    description_.text();
    return has_launcher() ? give_up_at_ != kNever : !description_.is_running();
  }

  void warn_once() {
    if (std::exchange(has_warned_, true)) return;
    options_.say(strf(
        "warning: cannot send the run to {}: {}; training goes on, and the tracker will catch up",
        options_.tracker, problem_));
  }

  /// Returns within a second, and says whether `socket` can be read.
  bool wait_for(int socket) {
    std::array<pollfd, 2> watched{
        {{socket, POLLIN}, {give_up_at_ == kNever ? options_.lifeline : -1, POLLIN}}};
    ::poll(watched.data(), watched.size(), 1000);
    if (watched[1].revents != 0)
      give_up_at_ = std::max(Clock::now(), busy_until_) + kLongestAfterJob;
    return watched[0].revents != 0;
  }

  UniqueFd start_python() {
    auto [ours, theirs] = make_socket_pair();
    const std::array descriptors{open_file("/dev/null", O_RDONLY), open_file("/dev/null", O_WRONLY),
                                 open_file("/dev/null", O_WRONLY), std::move(theirs)};
    const std::string chosen = value_of(machine_.environment, kTrackerPythonVariable);
    python_ = chosen.empty() ? find_python(machine_).native() : chosen;
    std::vector<std::string> command = support_.command_for(python_, "trackers.sender");
    command.insert(command.end(), {options_.tracker, run_.root()});
    // A scheduler may signal every process of a job, and the verdict has still to be sent.
    try {
      spawn({command, machine_.environment, descriptors, {}, signals_to_the_job()});
    } catch (const std::system_error& error) {
      throw std::system_error(error.code(), "cannot start " + in_quotes(python_));
    }
    return std::move(ours);
  }

  Outcome run_python() try {
    const UniqueFd socket = start_python();
    busy_until_ = Clock::now();
    for (std::string unread;;) {
      if (!wait_for(socket.get())) {
        if (Clock::now() < std::min(busy_until_ + kLongestSilence, give_up_at_)) continue;
        problem_ = "it does not answer";
        if (is_over()) return Outcome::kFailed;
        warn_once();
        continue;
      }
      std::array<char, 16384> block;
      const ssize_t count = ::read(socket.get(), block.data(), block.size());
      if (count <= 0) throw std::runtime_error(in_quotes(python_) + " has ended without a word");
      if (Clock::now() >= give_up_at_) throw std::runtime_error("it is too slow");
      unread.append(block.data(), static_cast<std::size_t>(count));
      if (!unread.ends_with('\n')) continue;
      if (const auto outcome = answer(socket.get(), parse_shallow(std::exchange(unread, ""))))
        return *outcome;
    }
  } catch (const std::exception& error) {
    problem_ = printable(description_.masked(error.what()));
    return Outcome::kFailed;
  }

  /// Python awaits the answer to each request, so there is one at a time.
  std::optional<Outcome> answer(int socket, const Json& request) {
    const std::string type = request.at("type");
    if (type == "sent") return Outcome::kSent;
    if (type == "left") return Outcome::kLeftToScript;
    if (type == "problem") throw std::runtime_error(request.at("text").get<std::string>());
    const Time began = Clock::now();
    std::string reply = "null";
    if (type == "say" && said_.insert(request.at("text")).second)
      options_.say(printable(description_.masked(request.at("text"))));
    if (type == "describe") reply = description_.text();
    if (type == "files") {
      fs::create_directories(scratch_.parent_path());
      reply = to_text(options_.sends_weights ? description_.files(scratch_, request.at("sent"))
                                             : Json());
    }
    // An import or an upload says how long it may take, which does not count against the tracker.
    const Time until = Clock::now() + from_seconds(request.value("busy", 0.0));
    if (give_up_at_ != kNever) give_up_at_ += until - std::max(began, busy_until_);
    busy_until_ = until;
    std::ignore = write_all(socket, reply + '\n');
    return std::nullopt;
  }

  const RunDirectory& run_;
  const SendOptions& options_;
  Machine machine_ = Machine::detect();
  PythonSupport support_;
  UniqueFd lock_;
  RunDescription description_;
  fs::path scratch_;
  std::string python_;
  std::string problem_;
  std::set<std::string> said_;
  Time busy_until_;
  Time give_up_at_ = kNever;
  bool has_warned_ = false;
};

}  // namespace

bool send_run(const RunDirectory& run, const SendOptions& options) {
  ::prctl(PR_SET_CHILD_SUBREAPER, 1);
  return Sender(run, options).send();
}

}  // namespace dtrain::launch
