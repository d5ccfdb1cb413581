#pragma once

#include <sstream>
#include <string_view>

// Messages that a program can write as if it ran alone. Each is one whole line, and neither needs
// a Group.
namespace dtrain {

/// Whether this process is rank 0 of its job, or is in none.
bool is_main_rank();

namespace detail {
void write_info(std::string_view line);
void write_warning(std::string_view line);

template <class... Parts>
std::string joined(const Parts&... parts) {
  std::ostringstream line;
  (line << ... << parts);
  return line.str();
}
}  // namespace detail

/// To stdout on rank 0; silent on the others.
template <class... Parts>
void log_info(const Parts&... parts) {
  if (is_main_rank()) detail::write_info(detail::joined(parts...));
}

/// To stderr on any rank, which it names.
template <class... Parts>
void log_warning(const Parts&... parts) {
  detail::write_warning(detail::joined(parts...));
}

}  // namespace dtrain
