#pragma once

#include <array>
#include <cstddef>

namespace dtrain::launch {

enum class Stream { kOut, kErr };

inline constexpr std::array kStreams{Stream::kOut, Stream::kErr};

constexpr const char* name_of(Stream stream) {
  return stream == Stream::kOut ? "stdout" : "stderr";
}

/// One value for stdout and one for stderr.
template <class Value>
struct PerStream {
  Value out{};
  Value err{};

  Value& operator[](Stream stream) { return stream == Stream::kOut ? out : err; }
  const Value& operator[](Stream stream) const { return stream == Stream::kOut ? out : err; }
};

}  // namespace dtrain::launch
