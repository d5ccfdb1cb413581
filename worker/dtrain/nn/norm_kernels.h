#pragma once

#include <cstdint>

// BatchNorm's passes over channels-last floats on the CPU, with sums in double precision. A ReLU
// and a 2x2 max-pool that follow it can be done in the same passes.
namespace dtrain::detail::kernels {

/// The channel count must be a multiple of this.
inline constexpr std::int64_t kLanes = 8;

struct Shape {
  std::int64_t pixels;  ///< Of all images together.
  std::int64_t channels;
  std::int64_t width;  ///< Only for pooling, which needs an even width and height.
};

/// y = x * scale + shift for each channel, then perhaps a ReLU.
struct Affine {
  const float* scale;
  const float* shift;
  bool relu;
};

/// dx = dy * Affine::scale + x * slope + offset.
struct Correction {
  const float* slope;
  const float* offset;
};

/// Adds the channels' sums of x to `sums`, and after them those of x squared.
void add_moments(Shape shape, const float* x, double* sums);

void normalize(Shape shape, const float* x, Affine affine, float* y);

/// Of each 2x2 window, the x that `scale` makes largest.
void pick_for_pooling(Shape shape, const float* x, const float* scale, float* picked);

/// Adds the channels' sums of dy to `sums`, and after them those of dy * x.
void add_gradient_moments(Shape shape, const float* x, const float* dy, Affine affine,
                          double* sums);

void input_gradient(Shape shape, const float* x, const float* dy, Affine affine,
                    Correction correction, float* dx);

/// `picked` and `dy` have a value for each window.
void pooled_input_gradient(Shape shape, const float* x, const float* picked, const float* dy,
                           Affine affine, Correction correction, float* dx);

}  // namespace dtrain::detail::kernels
