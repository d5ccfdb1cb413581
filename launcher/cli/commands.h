#pragma once

#include <string>
#include <vector>

// Each command takes the arguments after its name and returns the exit status. Bad ones throw
// InputError.
namespace dtrain::launch {

int launch_command(const std::vector<std::string>& arguments);
/// What `dtrain launch` starts on each host.
int agent_entry_command(const std::vector<std::string>& arguments);
int store_command(const std::vector<std::string>& arguments);

}  // namespace dtrain::launch
