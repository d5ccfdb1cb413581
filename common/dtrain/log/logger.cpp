#include "dtrain/log/logger.h"

#include <unistd.h>

#include <cstdlib>
#include <tuple>

#include "dtrain/files.h"
#include "dtrain/terminal.h"
#include "dtrain/text.h"

namespace dtrain {
namespace {

std::int64_t own_rank() {
  const char* const rank = std::getenv("RANK");
  return rank == nullptr ? 0 : to_integer(trim(rank)).value_or(0);
}

}  // namespace

bool is_main_rank() { return own_rank() == 0; }

// A closed console is no reason to stop training.
void detail::write_info(std::string_view line) {
  std::ignore = write_all(STDOUT_FILENO, strf("{}\n", line));
}

void detail::write_warning(std::string_view line) {
  const std::string_view over_any_bar = can_redraw(STDERR_FILENO) ? kEraseLine : "";
  const std::string who = is_main_rank() ? "" : strf(" on rank {}", own_rank());
  std::ignore = write_all(STDERR_FILENO, strf("{}warning{}: {}\n", over_any_bar, who, line));
}

}  // namespace dtrain
