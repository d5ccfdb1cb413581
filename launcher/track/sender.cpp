#include "launcher/track/sender.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/prctl.h>

#include <set>

#include "dtrain/error.h"
#include "dtrain/text.h"
#include "launcher/plan/tracking.h"
#include "launcher/process/process_tree.h"
#include "launcher/process/side_process.h"
#include "launcher/track/run_description.h"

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
  if (!is_present(run.id())) run.make_id();
  return lock;
} catch (const std::system_error& error) {
  throw InputError(
      strf("{}; the run must note what has been sent, so track a copy that you can write to",
           error.what()));
}

// An SDK's helpers may leave its session, and are then ours as orphans.
void kill_descendants() {
  for (std::vector<pid_t> children; !(children = children_of(::getpid())).empty();)
    std::ranges::for_each(children, end_child);
}

// What launcher/python/_dtrain/trackers/sender.py asks. It awaits the answer to each.
struct Describe {};
struct ListFiles {
  Json sent;
};
struct Tell {
  std::string text;
};
/// An import or an upload says how long it may take, which does not count against the tracker.
struct Wait {
  double busy = 0;
};
struct Finished {
  bool is_left_to_script = false;
  std::string problem;
};
using Question = std::variant<Describe, ListFiles, Tell, Wait, Finished>;

/// One Python after another asks it what to send. A fresh one follows a failure, since an SDK that
/// has failed is in no known state.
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
      while (Clock::now() < retry_at && !is_over()) watch_launcher(1s);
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

  void watch_launcher(std::chrono::milliseconds time) {
    if (await_input(give_up_at_ == kNever ? options_.lifeline : -1, time))
      give_up_at_ = std::max(Clock::now(), busy_until_) + kLongestAfterJob;
  }

  Outcome run_python() try {
    const auto command = python_command(machine_, machine_.environment, "trackers.sender",
                                        {options_.tracker, run_.root()});
    asio::io_context io(1);
    std::optional<Finished> finished;
    SideProcess python(
        io, command, machine_.environment, {3}, lines_of<Question>([&](const Question& question) {
          if (Clock::now() >= give_up_at_) throw std::runtime_error("it is too slow");
          if (const auto* const last = std::get_if<Finished>(&question)) finished = *last;
          if (!finished) python.socket().write(answer(question) + '\n');
        }),
        [&] { finished = {.problem = in_quotes(command[0]) + " has ended without a word"}; });
    for (busy_until_ = Clock::now(); !finished; watch_launcher(0s)) {
      if (io.run_one_for(1s) > 0 ||
          Clock::now() < std::min(busy_until_ + kLongestSilence, give_up_at_))
        continue;
      problem_ = "it does not answer";
      if (is_over()) return Outcome::kFailed;
      warn_once();
    }
    if (!finished->problem.empty()) throw std::runtime_error(finished->problem);
    return finished->is_left_to_script ? Outcome::kLeftToScript : Outcome::kSent;
  } catch (const std::exception& error) {
    problem_ = printable(description_.masked(error.what()));
    return Outcome::kFailed;
  }

  std::string answer(const Question& question) {
    const Time began = Clock::now();
    std::string reply = std::holds_alternative<Describe>(question) ? description_.text() : "null";
    if (const auto* const tell = std::get_if<Tell>(&question);
        tell && said_.insert(tell->text).second)
      options_.say(printable(description_.masked(tell->text)));
    if (const auto* const list = std::get_if<ListFiles>(&question);
        list && options_.sends_weights) {
      fs::create_directories(scratch_.parent_path());
      reply = to_text(description_.files(scratch_, list->sent));
    }
    const auto* const wait = std::get_if<Wait>(&question);
    const Time until = Clock::now() + from_seconds(wait != nullptr ? wait->busy : 0);
    if (give_up_at_ != kNever) give_up_at_ += until - std::max(began, busy_until_);
    busy_until_ = until;
    return reply;
  }

  const RunDirectory& run_;
  const SendOptions& options_;
  Machine machine_ = Machine::detect();
  UniqueFd lock_;
  RunDescription description_;
  fs::path scratch_;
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
