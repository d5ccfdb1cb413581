// Boost.Process is headers plus a library, and of that library spawn.cpp needs a few functions.
// Linking it would load Boost.Regex and 35 MB of ICU into every launch, and tie `dtrain` to its
// conda environment, so they are defined here.
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>

#include <boost/process/v2/detail/last_error.hpp>
#include <boost/process/v2/detail/throw_error.hpp>
#include <boost/process/v2/error.hpp>
#include <boost/process/v2/posix/detail/close_handles.hpp>
#include <boost/system/system_error.hpp>
#include <climits>

namespace {

void close_between(unsigned first, unsigned last) {
  if (first > last || ::syscall(SYS_close_range, first, last, 0) == 0) return;
  // Before Linux 5.9. Descriptors are handed out lowest first, so a huge limit need not be walked.
  const auto limit = static_cast<unsigned>(std::min(::sysconf(_SC_OPEN_MAX), 65536L));
  for (unsigned fd = first; fd <= last && fd < limit; ++fd) ::close(static_cast<int>(fd));
}

}  // namespace

BOOST_PROCESS_V2_BEGIN_NAMESPACE

// A header calls these at start-up. Only conversions that we do not use report in these categories.
const error_category& error::get_utf8_category() { return system_category(); }
const error_category& error::get_exit_code_category() { return system_category(); }

error_code detail::get_last_error() { return {errno, system_category()}; }

void detail::do_throw_error(const error_code& err) { throw system_error(err); }

void detail::do_throw_error(const error_code& err, const char* location) {
  throw system_error(err, location);
}

void posix::detail::close_all(const std::vector<int>& whitelist, error_code& /*ec*/) {
  unsigned next = 0;
  for (const int kept : whitelist) {  // sorted
    if (kept > 0) close_between(next, static_cast<unsigned>(kept) - 1);
    next = static_cast<unsigned>(kept) + 1;
  }
  close_between(next, UINT_MAX);
}

BOOST_PROCESS_V2_END_NAMESPACE
