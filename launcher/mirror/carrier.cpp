#include "launcher/mirror/carrier.h"

#include <nlohmann/json.hpp>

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
  const auto on_message = [this](const Json& answer) {
    if (answer["type"] != "carried") return give_up();
    if (const auto entry = under_way_.extract(answer.at("key")))
      entry.mapped()({entry.key(), answer.at("has_arrived")});
  };
  try {
    if (!python_) {
      python_.emplace(io_, job_.machine, tracker_environment(job_),
                      std::vector<std::string>{"carry", job_.options().mirror, job_.paths.run_dir},
                      on_message, [this] { give_up(); });
    }
    python_->send({{"key", order.key}, {"file", order.file}});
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
