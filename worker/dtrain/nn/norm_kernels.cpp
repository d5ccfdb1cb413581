#include "dtrain/nn/norm_kernels.h"

#include <algorithm>
#include <array>

#include "dtrain/runtime/vectorised.h"

namespace dtrain::detail::kernels {
namespace {

using Floats __attribute__((vector_size(32), aligned(4), may_alias)) = float;
using HalfOfFloats __attribute__((vector_size(16))) = float;
using Doubles __attribute__((vector_size(32))) = double;

// Pixels that stay in the cache while each group of channels takes its turn over them.
constexpr std::int64_t kBlock = 64;

[[gnu::always_inline]] inline const Floats& at(const float* data, std::int64_t offset) {
  return *reinterpret_cast<const Floats*>(data + offset);
}

[[gnu::always_inline]] inline Floats& at(float* data, std::int64_t offset) {
  return *reinterpret_cast<Floats*>(data + offset);
}

/// Running sums of `a` and of `a * b`.
class Sums {
 public:
  [[gnu::always_inline]] void add(const Floats& a, const Floats& b) {
    add_half(0, __builtin_shufflevector(a, a, 0, 1, 2, 3),
             __builtin_shufflevector(b, b, 0, 1, 2, 3));
    add_half(1, __builtin_shufflevector(a, a, 4, 5, 6, 7),
             __builtin_shufflevector(b, b, 4, 5, 6, 7));
  }

  [[gnu::always_inline]] void add_to(double* plain, double* products) const {
    for (std::size_t lane = 0; lane < kLanes; ++lane) {
      plain[lane] += halves_[lane / 4].plain[lane % 4];
      products[lane] += halves_[lane / 4].products[lane % 4];
    }
  }

 private:
  [[gnu::always_inline]] void add_half(std::size_t half, HalfOfFloats a, HalfOfFloats b) {
    const Doubles wide = __builtin_convertvector(a, Doubles);
    halves_[half].plain += wide;
    halves_[half].products += wide * __builtin_convertvector(b, Doubles);
  }

  struct Half {
    Doubles plain;
    Doubles products;
  };
  std::array<Half, 2> halves_{};
};

/// Zeroes the gradient where the ReLU was shut.
[[gnu::always_inline]] inline void gate(Floats& dy, const Floats& x, const Affine& affine,
                                        std::int64_t channel) {
  if (affine.relu) dy = (x * at(affine.scale, channel)) + at(affine.shift, channel) > 0 ? dy : 0;
}

/// Where the four pixels of a window lie, from its first.
[[gnu::always_inline]] inline std::array<std::int64_t, 4> corners(Shape shape) {
  const std::int64_t row = shape.width * shape.channels;
  return {0, shape.channels, row, row + shape.channels};
}

[[gnu::always_inline]] inline std::int64_t first_of_window(Shape shape, std::int64_t window) {
  const std::int64_t across = shape.width / 2;
  return ((4 * window) - (2 * (window % across))) * shape.channels;
}

}  // namespace

DTRAIN_VECTORISED void add_moments(Shape shape, const float* x, double* sums) {
  for (std::int64_t start = 0; start < shape.pixels; start += kBlock) {
    const std::int64_t end = std::min(start + kBlock, shape.pixels) * shape.channels;
    for (std::int64_t c = 0; c < shape.channels; c += kLanes) {
      Sums block;
      for (std::int64_t i = (start * shape.channels) + c; i < end; i += shape.channels)
        block.add(at(x, i), at(x, i));
      block.add_to(sums + c, sums + shape.channels + c);
    }
  }
}

DTRAIN_VECTORISED void normalize(Shape shape, const float* x, Affine affine, float* y) {
  for (std::int64_t i = 0; i < shape.pixels * shape.channels; i += shape.channels) {
    for (std::int64_t c = 0; c < shape.channels; c += kLanes) {
      const Floats value = (at(x, i + c) * at(affine.scale, c)) + at(affine.shift, c);
      // Written so that a NaN gets through.
      at(y, i + c) = affine.relu ? (value < 0 ? 0 : value) : value;
    }
  }
}

DTRAIN_VECTORISED void pick_for_pooling(Shape shape, const float* x, const float* scale,
                                        float* picked) {
  for (std::int64_t window = 0; window < shape.pixels / 4; ++window) {
    const float* const first = x + first_of_window(shape, window);
    for (std::int64_t c = 0; c < shape.channels; c += kLanes) {
      Floats best = at(first, c);
      for (const std::int64_t corner : corners(shape)) {
        const Floats next = at(first, corner + c);
        best = next * at(scale, c) > best * at(scale, c) ? next : best;
      }
      at(picked, (window * shape.channels) + c) = best;
    }
  }
}

DTRAIN_VECTORISED void add_gradient_moments(Shape shape, const float* x, const float* dy,
                                            Affine affine, double* sums) {
  for (std::int64_t start = 0; start < shape.pixels; start += kBlock) {
    const std::int64_t end = std::min(start + kBlock, shape.pixels) * shape.channels;
    for (std::int64_t c = 0; c < shape.channels; c += kLanes) {
      Sums block;
      for (std::int64_t i = (start * shape.channels) + c; i < end; i += shape.channels) {
        Floats gradient = at(dy, i);
        gate(gradient, at(x, i), affine, c);
        block.add(gradient, at(x, i));
      }
      block.add_to(sums + c, sums + shape.channels + c);
    }
  }
}

DTRAIN_VECTORISED void input_gradient(Shape shape, const float* x, const float* dy, Affine affine,
                                      Correction correction, float* dx) {
  for (std::int64_t i = 0; i < shape.pixels * shape.channels; i += shape.channels) {
    for (std::int64_t c = 0; c < shape.channels; c += kLanes) {
      Floats gradient = at(dy, i + c);
      gate(gradient, at(x, i + c), affine, c);
      at(dx, i + c) = (gradient * at(affine.scale, c)) +
                      ((at(x, i + c) * at(correction.slope, c)) + at(correction.offset, c));
    }
  }
}

DTRAIN_VECTORISED void pooled_input_gradient(Shape shape, const float* x, const float* picked,
                                             const float* dy, Affine affine, Correction correction,
                                             float* dx) {
  for (std::int64_t window = 0; window < shape.pixels / 4; ++window) {
    const std::int64_t first = first_of_window(shape, window);
    for (std::int64_t c = 0; c < shape.channels; c += kLanes) {
      const Floats best = at(picked, (window * shape.channels) + c);
      Floats unspent = at(dy, (window * shape.channels) + c);
      gate(unspent, best, affine, c);
      unspent *= at(affine.scale, c);
      // Of equal values the first takes the gradient, as in max_pool2d.
      for (const std::int64_t corner : corners(shape)) {
        const Floats value = at(x, first + corner + c);
        at(dx, first + corner + c) = (value == best ? unspent : 0) +
                                     ((value * at(correction.slope, c)) + at(correction.offset, c));
        unspent = value == best ? 0 : unspent;
      }
    }
  }
}

}  // namespace dtrain::detail::kernels
