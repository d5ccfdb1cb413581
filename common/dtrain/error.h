#pragma once

#include <stdexcept>
#include <string>

namespace dtrain {

/// Exit status for a bad command line, config or data file.
inline constexpr int kExitBadInput = 2;

/// Something the user gave us is wrong, so trying again cannot help. The message says what, where
/// and how to mend it, and is shown as it is.
class InputError : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// Another rank has failed, and this one only follows. The cause is what that rank throws.
class PeerError : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// The loss or the weights are no longer numbers. Trying again would end the same way.
class NonFiniteError : public std::runtime_error {
 public:
  NonFiniteError(const std::string& message, int job_rank)
      : std::runtime_error(message), rank(job_rank) {}

  int rank;  ///< On which it showed first.
};

}  // namespace dtrain
