#include "dtrain/heartbeat.h"

#include <fcntl.h>
#include <sys/stat.h>

#include <thread>

#include "dtrain/clock.h"

namespace dtrain {
namespace {

constexpr double kSecondsToDie = 20;
// The file's time is from another machine's clock, which is believed only to within this much.
constexpr double kSecondsOfSkew = 280;

/// Opening the file makes a network file system ask its server.
std::optional<double> touched_at(const fs::path& file) {
  const UniqueFd opened(::open(file.c_str(), O_RDONLY | O_CLOEXEC));
  struct stat found{};
  if (::fstat(opened.get(), &found) != 0 && ::stat(file.c_str(), &found) != 0) return std::nullopt;
  return static_cast<double>(found.st_mtim.tv_sec) +
         (1e-9 * static_cast<double>(found.st_mtim.tv_nsec));
}

}  // namespace

void beat(const fs::path& file) { ::utimensat(AT_FDCWD, file.c_str(), nullptr, 0); }

bool has_heartbeat(const fs::path& file) {
  const std::optional<double> first = touched_at(file);
  if (!first || epoch_seconds() - *first > kSecondsToDie + kSecondsOfSkew) return false;
  const auto end = std::chrono::steady_clock::now() + std::chrono::duration<double>(kSecondsToDie);
  while (std::chrono::steady_clock::now() < end) {
    std::this_thread::sleep_for(std::chrono::milliseconds(100));
    if (const std::optional<double> now = touched_at(file); now != first) return now.has_value();
  }
  return false;
}

}  // namespace dtrain
