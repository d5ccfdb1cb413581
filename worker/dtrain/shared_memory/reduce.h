#pragma once

#include <cstddef>
#include <span>

#include <c10/core/ScalarType.h>

namespace dtrain::detail {

struct Arithmetic {
  enum class Op { kSum, kProduct, kMin, kMax };

  c10::ScalarType type;
  Op op;
};

bool can_reduce(c10::ScalarType type);

/// Combines two or more `inputs` element by element, always from the first to the last, so the
/// result does not depend on how a tensor is cut up. 16-bit floats are rounded once, at the end.
/// `output` may be one of the inputs.
void reduce(Arithmetic arithmetic, std::span<const std::byte* const> inputs, std::byte* output,
            std::size_t bytes);

}  // namespace dtrain::detail
