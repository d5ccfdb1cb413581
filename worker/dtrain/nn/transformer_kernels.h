#pragma once

#include <cstdint>

// Passes over floats on the CPU whose cost is mostly that of the exponential.
namespace dtrain::detail::kernels {

void gelu(const float* x, std::int64_t count, float* y);
void gelu_gradient(const float* x, const float* dy, std::int64_t count, float* dx);

/// `chances` may be `scores`. Returns the logarithm of the sum of the scores' exponentials.
float softmax(const float* scores, std::int64_t count, float scale, float* chances);

/// Turns the gradient of such `chances` into that of the scores, in place.
void softmax_gradient(const float* chances, std::int64_t count, float scale, float* gradient);

}  // namespace dtrain::detail::kernels
