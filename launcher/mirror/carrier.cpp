#include "launcher/mirror/carrier.h"

#include "dtrain/run_directory.h"
#include "launcher/plan/tracking.h"

namespace dtrain::launch {

Carrier::~Carrier() {
  std::error_code ignored;
  if (!job_.options().mirror.empty() && !job_.paths.run_dir.empty())
    fs::remove_all(RunDirectory(job_.paths.run_dir).outbox(), ignored);
}

void Carrier::execute(const CarryFile& order, std::function<void(const FileCarried&)> report) {
  under_way_[order.key] = std::move(report);
  if (has_failed_) return give_up();
  const auto on_message = [this](const std::variant<FileCarried>& answer) {
    if (const auto entry = under_way_.extract(std::get<0>(answer).key))
      entry.mapped()(std::get<0>(answer));
  };
  try {
    if (!python_) {
      python_.emplace(io_, job_.machine, tracker_environment(job_),
                      std::vector<std::string>{"carry", job_.options().mirror, job_.paths.run_dir},
                      lines_of<std::variant<FileCarried>>(on_message), [this] { give_up(); });
    }
    python_->socket().send_line(json_of(order));
  } catch (const std::runtime_error&) {
    give_up();
  }
}

void Carrier::give_up() {
  has_failed_ = true;
  python_.reset();
  for (const auto& [key, report] : std::exchange(under_way_, {})) report({key, false});
}

}  // namespace dtrain::launch
