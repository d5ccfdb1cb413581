#pragma once

#include <optional>
#include <string>
#include <string_view>

namespace dtrain {

/// Names the file in which a failing rank may explain itself.
inline constexpr const char* kErrorFileVariable = "TORCHELASTIC_ERROR_FILE";

/// The content of that file, in the format of torch.distributed.elastic's `@record`.
struct RecordedError {
  std::string message;
  std::string stack;
  double time = 0;         ///< Epoch seconds.
  bool permanent = false;  ///< Our addition: a restart would fail in the same way.

  /// Nothing if `json` is not an error file. It comes from a user's program, so it may be anything.
  static std::optional<RecordedError> parse(std::string_view json);

  std::string to_json(std::optional<int> exit_code = std::nullopt) const;
};

}  // namespace dtrain
