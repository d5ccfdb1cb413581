#pragma once

#include <string>
#include <vector>

#include "launcher/observe/history.h"

namespace dtrain::launch {

/// One HTML page that needs no other file, and has no script.
std::string render_report(const std::vector<RunHistory>& runs);

}  // namespace dtrain::launch
