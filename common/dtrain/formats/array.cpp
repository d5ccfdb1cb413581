#include "dtrain/formats/array.h"

#include <algorithm>
#include <array>

#include "dtrain/error.h"
#include "dtrain/text.h"

namespace dtrain::formats {

constexpr std::size_t kMostDimensions = 32;

std::size_t size_of(Element element) {
  constexpr std::array<std::size_t, 10> kInOrder{8, 4, 2, 2, 8, 4, 2, 1, 1, 1};
  return kInOrder.at(static_cast<std::size_t>(element));
}

void refuse(const fs::path& file, std::string_view problem) {
  throw InputError(strf("{}: {}", printable(file.native()), problem));
}

std::string describe(const std::vector<std::int64_t>& shape) {
  std::vector<std::string> extents;
  extents.reserve(shape.size());
  for (const std::int64_t extent : shape) extents.push_back(std::to_string(extent));
  return "[" + join(extents, ", ") + "]";
}

bool is_possible(Element element, const std::vector<std::int64_t>& shape) {
  constexpr std::uint64_t kMostBytes = std::uint64_t{1} << 60;
  // Strides must not overflow even where an extent of 0 leaves no data.
  std::uint64_t span = size_of(element);
  return shape.size() <= kMostDimensions && std::ranges::all_of(shape, [&](std::int64_t extent) {
           return extent >= 0 &&
                  !__builtin_mul_overflow(span, std::max<std::int64_t>(extent, 1), &span) &&
                  span <= kMostBytes;
         });
}

void measure(Array& array, const fs::path& file) {
  if (array.shape.size() > kMostDimensions)
    refuse(file, strf("is damaged: its header declares {} dimensions", array.shape.size()));
  if (!is_possible(array.element, array.shape))
    refuse(file, "is damaged: its header declares the impossible shape " + describe(array.shape));
  array.bytes = size_of(array.element);
  for (const std::int64_t extent : array.shape) array.bytes *= static_cast<std::uint64_t>(extent);
}

}  // namespace dtrain::formats
