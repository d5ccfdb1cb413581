#pragma once

#include <optional>
#include <string>
#include <string_view>

namespace dtrain {

/// "SIGTERM", or "signal 40" for one without a name.
std::string signal_name(int signal);

/// Reads "SIGTERM" or "term".
std::optional<int> signal_number(std::string_view name);

}  // namespace dtrain
