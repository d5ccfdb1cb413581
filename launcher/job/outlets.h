#pragma once

#include <nlohmann/json.hpp>

#include "launcher/job/event_hook.h"
#include "launcher/job/local_node.h"
#include "launcher/job/tracker_process.h"
#include "launcher/mirror/mirror_process.h"
#include "launcher/supervisor/actions.h"

namespace dtrain::launch {

/// The processes through which a coordinator's job reaches the outside: its mirror, its tracker and
/// the user's hook. Each exists only if the user has asked for it.
class Outlets {
 public:
  explicit Outlets(LocalNode& node)
      : node_(node), hook_(node.frontend.io(), node.job, node.speaker()) {}

  void start_mirror(bool is_under_way, MirrorProcess::Callbacks callbacks) {
    if (!node_.job.options().mirror.empty())
      mirror_.emplace(node_.frontend.io(), node_.job, is_under_way, std::move(callbacks));
  }
  MirrorProcess* mirror() { return mirror_ ? &*mirror_ : nullptr; }

  void start_tracker() {
    if (!tracker_ && !node_.job.options().track.empty())
      tracker_.emplace(node_.frontend.io(), node_.job, node_.speaker());
  }

  void on_event(const Record& line) {
    if (!node_.job.options().on_event.empty()) hook_.on_event(node_.record.value().to_json(line));
  }

  /// Calls `then` once all has been sent, or is given up.
  void finish(bool was_stopped, const std::function<void()>& then) {
    const auto finish_hook = [this, then] { hook_.finish(then); };
    tracker_ ? tracker_->finish(was_stopped, finish_hook) : finish_hook();
  }

  void give_up() {
    if (tracker_) tracker_->give_up();
    hook_.give_up();
  }

 private:
  LocalNode& node_;
  std::optional<MirrorProcess> mirror_;
  std::optional<TrackerProcess> tracker_;
  EventHook hook_;
};

}  // namespace dtrain::launch
