#pragma once

#include <string>

namespace dtrain::launch {

/// Our spelling of a flag of horovodrun's or mpiexec's. Any other word stays as it is. Throws
/// InputError, with what to give instead, for a flag of theirs that has no spelling here.
std::string translate_foreign_flag(const std::string& word);

}  // namespace dtrain::launch
