#include "launcher/job/health_check.h"

#include "dtrain/error.h"
#include "dtrain/text.h"

namespace dtrain::launch {

HealthCheck::HealthCheck(LocalNode& node) : alarm_(node.frontend.io()) {
  constexpr const char* kVariable = "TORCHELASTIC_HEALTH_CHECK_PORT";
  const std::string text = value_of(node.job.machine.environment, kVariable);
  if (text.empty() || !node.job.request.host_name.empty()) return;
  const std::int64_t port = to_integer(trim(text)).value_or(0);
  if (port < 1 || port > 65535)
    throw InputError(
        strf("{} is {}; give a port from 1 to 65535, or unset it", kVariable, in_quotes(text)));
  note_life();
  try {
    server_.emplace(node.network, static_cast<std::uint16_t>(port),
                    [this] { return Clock::now() < alive_at_.load() + std::chrono::minutes(1); });
  } catch (const std::system_error& error) {
    node.job.notes.push_back(strf("warning: no health check on port {} ({}): {}", port, kVariable,
                                  error.code().message()));
  }
}

void HealthCheck::note_life() {
  alive_at_ = Clock::now();
  alarm_.set_in(std::chrono::seconds(1), [this] { note_life(); });
}

}  // namespace dtrain::launch
