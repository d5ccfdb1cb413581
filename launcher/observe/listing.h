#pragma once

#include <string>
#include <vector>

#include "launcher/observe/history.h"

// What `dtrain list` prints. `now` is in epoch seconds.
namespace dtrain::launch {

std::string list_as_table(const std::vector<RunHistory>& runs, double now, bool in_colour);
std::string list_as_json_lines(const std::vector<RunHistory>& runs, double now);

}  // namespace dtrain::launch
