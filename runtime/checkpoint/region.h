#pragma once

#include <cstdint>
#include <vector>

#include "dtrain/formats/array.h"

namespace dtrain::runtime {

using Shape = std::vector<std::int64_t>;

/// A whole tensor, of which each rank may hold only a part.
struct TensorType {
  formats::Element element = formats::Element::kU8;
  Shape shape;
  /// The dimensions in the order in which they are stored, outermost first. Empty is row-major.
  Shape order;

  auto operator<=>(const TensorType&) const = default;
};

/// A part of a tensor. With one dimension it is a range of the tensor's elements in their stored
/// order, which is how ZeRO cuts. With more it is a box in a row-major tensor.
struct Region {
  Shape offset;
  Shape shape;

  static Region range(std::int64_t first, std::int64_t count) { return {{first}, {count}}; }
  static Region all_of(const TensorType& tensor);

  auto operator<=>(const Region&) const = default;
};

std::int64_t count_elements(const Shape& shape);
std::uint64_t count_bytes(const TensorType& tensor, const Region& region);

/// Whether `tensor` is of a possible size and order, and `region` lies within it.
bool is_valid(const TensorType& tensor, const Region& region);

/// Elements that two regions share, and that follow each other in both.
struct Overlap {
  std::int64_t in_first = 0;  ///< How many of that region's own elements come before them.
  std::int64_t in_second = 0;
  std::int64_t count = 0;
};

/// It is quick, and never says no where they do.
bool may_overlap(const TensorType& tensor, const Region& first, const Region& second);

std::vector<Overlap> find_overlaps(const TensorType& tensor, const Region& first,
                                   const Region& second);

}  // namespace dtrain::runtime
