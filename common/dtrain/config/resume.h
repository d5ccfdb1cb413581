#pragma once

#include <string>
#include <vector>

namespace dtrain::config {

/// Compares the config that a run was saved under with the one that is to continue it, both as
/// `to_yaml` writes them. Returns the changes that alter training from here on, such as
/// "optimizer.lr was 0.1 and is now 0.01". Throws InputError listing those that the saved state
/// does not fit; `saved_in` names it there.
std::vector<std::string> check_resumable(const std::string& saved, const std::string& current,
                                         const std::string& saved_in);

}  // namespace dtrain::config
