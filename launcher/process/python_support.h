#pragma once

#include <string>

namespace dtrain::launch {

/// The files of launcher/python/, which are built into the launcher. Python imports them as a zip
/// archive straight from memory, so there is nothing to install and nothing to clean up. Throws
/// std::system_error.
std::string python_archive();

/// `ulimit -f` also limits a file in memory.
bool python_archive_fits();

}  // namespace dtrain::launch
