#pragma once

#include <cstdint>
#include <cstdlib>
#include <string_view>

#include "dtrain/error.h"
#include "dtrain/formats/array_files.h"

namespace dtrain::test {

inline void require(bool holds) {
  if (!holds) std::abort();
}

/// Input may be refused with an InputError. Any other exception ends the fuzzer.
template <class Read>
int accept_or_refuse(const std::uint8_t* data, std::size_t size, const Read& read) {
  try {
    read(std::string_view(reinterpret_cast<const char*>(data), size));
  } catch (const InputError& refusal) {
    require(*refusal.what() != '\0');
  }
  return 0;
}

/// What a reader relies on when it makes a tensor over the file.
inline void require_within(const formats::Array& array, std::string_view content) {
  auto bytes = static_cast<long double>(formats::size_of(array.element));
  for (const std::int64_t extent : array.shape) {
    require(extent >= 0);
    bytes *= static_cast<long double>(extent);
  }
  require(bytes == array.bytes && array.offset <= content.size() &&
          array.bytes <= content.size() - array.offset);
}

}  // namespace dtrain::test
