#include "launcher/job/event_hook.h"

#include <algorithm>
#include <array>

#include <nlohmann/json.hpp>

#include "dtrain/clock.h"
#include "dtrain/text.h"
#include "launcher/plan/tracking.h"

namespace dtrain::launch {

void EventHook::on_event(Json event) {
  constexpr std::array kWanted{"attempt_failed", "finding",         "stall_began", "stall_ended",
                               "node_lost",      "checkpoint_lost", "job_finished"};
  constexpr std::size_t kMostWaiting = 100;
  if (job_.options().on_event.empty() ||
      std::ranges::count(kWanted, event.at("event").get<std::string>()) == 0)
    return;
  event["time"] = epoch_seconds();
  event["run"] = job_.paths.run_dir.native();
  if (waiting_.size() == kMostWaiting) waiting_.pop_front();
  waiting_.push_back(to_text(event) + '\n');
  if (!running_) run_next();
}

void EventHook::run_next() {
  running_.reset();
  if (waiting_.empty()) return give_up();
  running_ = std::make_unique<ShellCommand>(
      io_, job_.options().on_event, tracker_environment(job_), waiting_.front(),
      from_seconds(job_.options().hook_timeout), [this](const std::string& problem) {
        if (!problem.empty() && !std::exchange(has_warned_, true))
          say_("warning: the command of --on-event " + problem);
        // Behind a slow command, the ending matters most.
        if (on_done_ && !problem.empty() && waiting_.size() > 1)
          waiting_.erase(waiting_.begin(), std::prev(waiting_.end()));
        run_next();
      });
  waiting_.pop_front();
}

void EventHook::finish(std::function<void()> on_done) {
  on_done_ = std::move(on_done);
  if (!running_) return give_up();
  alarm_.set_in(2 * from_seconds(job_.options().hook_timeout), [this] { give_up(); });
}

void EventHook::give_up() {
  if (!on_done_) return;
  running_.reset();
  alarm_.cancel();
  std::exchange(on_done_, nullptr)();
}

}  // namespace dtrain::launch
