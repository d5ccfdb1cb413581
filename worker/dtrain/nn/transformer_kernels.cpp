#include "dtrain/nn/transformer_kernels.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <numbers>
#include <numeric>

#include "dtrain/runtime/vectorised.h"

namespace dtrain::detail::kernels {
namespace {

// Sums are kept in this many lanes on every instruction set, so that all round alike.
constexpr std::int64_t kSumLanes = 16;
using Lanes = std::array<float, kSumLanes>;

/// Accurate to about two units in the last place, and simple enough for the compiler to vectorise.
[[gnu::always_inline]] inline float exponential(float x) {
  constexpr float kRounder = 0x1.8p23F;  // adding it leaves a whole number in the low bits
  x = x < -87.0F ? -87.0F : x;
  x = x > 88.0F ? 88.0F : x;
  const float shifted = (x * std::numbers::log2e_v<float>)+kRounder;
  const float power = shifted - kRounder;
  const float r = (x - (power * 0.693359375F)) + (power * 2.12194440e-4F);  // ln 2 in two parts
  float series = 1.0F / 720;
  for (const float term : {1.0F / 120, 1.0F / 24, 1.0F / 6, 0.5F, 1.0F, 1.0F})
    series = (series * r) + term;
  return series * std::bit_cast<float>((std::bit_cast<std::uint32_t>(shifted) + 127) << 23);
}

// GELU is x times the logistic function of a cubic in x.
constexpr float kLinear = 2 * std::numbers::sqrt2_v<float> * std::numbers::inv_sqrtpi_v<float>;
constexpr float kCubic = 0.044715F * kLinear;

// The bound keeps later products from becoming subnormal, which is slow.
[[gnu::always_inline]] inline float gelu_gate(float x) {
  const float exponent = -x * (kLinear + (kCubic * x * x));
  return exponent > 40.0F ? 0 : 1 / (1 + exponential(exponent));
}

template <class Step>
[[gnu::always_inline]] inline Lanes fold_lanes(std::int64_t count, float first, const Step& step) {
  Lanes lanes;
  lanes.fill(first);
  std::int64_t i = 0;
  for (; i + kSumLanes <= count; i += kSumLanes) {
#pragma GCC unroll 1
    for (std::int64_t lane = 0; lane < kSumLanes; ++lane) lanes[lane] = step(lanes[lane], i + lane);
  }
  for (std::int64_t lane = 0; i + lane < count; ++lane) lanes[lane] = step(lanes[lane], i + lane);
  return lanes;
}

}  // namespace

DTRAIN_WIDELY_VECTORISED void gelu(const float* x, std::int64_t count, float* y) {
  for (std::int64_t i = 0; i < count; ++i) y[i] = x[i] * gelu_gate(x[i]);
}

DTRAIN_WIDELY_VECTORISED void gelu_gradient(const float* x, const float* dy, std::int64_t count,
                                            float* dx) {
  for (std::int64_t i = 0; i < count; ++i) {
    const float gate = gelu_gate(x[i]);
    dx[i] = dy[i] * gate * (1 + (x[i] * (1 - gate) * (kLinear + (3 * kCubic * x[i] * x[i]))));
  }
}

DTRAIN_WIDELY_VECTORISED float softmax(const float* scores, std::int64_t count, float scale,
                                       float* chances) {
  const float highest =
      std::ranges::max(fold_lanes(count, scores[0], [&](float most, std::int64_t i) {
        return scores[i] > most ? scores[i] : most;
      }));
  for (std::int64_t i = 0; i < count; ++i) {
    const float exponent = (scores[i] - highest) * scale;
    chances[i] = exponent < -40.0F ? 0 : exponential(exponent);
  }
  const Lanes sums =
      fold_lanes(count, 0, [&](float sum, std::int64_t i) { return sum + chances[i]; });
  const float total = std::reduce(sums.begin(), sums.end());
  const float share = 1 / total;
  for (std::int64_t i = 0; i < count; ++i) chances[i] *= share;
  return (highest * scale) + std::log(total);
}

DTRAIN_WIDELY_VECTORISED void softmax_gradient(const float* chances, std::int64_t count,
                                               float scale, float* gradient) {
  const Lanes sums = fold_lanes(
      count, 0, [&](float sum, std::int64_t i) { return sum + (chances[i] * gradient[i]); });
  const float mean = std::reduce(sums.begin(), sums.end());
  for (std::int64_t i = 0; i < count; ++i) gradient[i] = (gradient[i] - mean) * chances[i] * scale;
}

}  // namespace dtrain::detail::kernels
