#include "dtrain/nn/winograd_kernels.h"

#include <array>
#include <vector>

#include "dtrain/runtime/vectorised.h"

namespace dtrain::detail::kernels {
namespace {

using Channels __attribute__((vector_size(32), aligned(4), may_alias)) = float;
constexpr std::int64_t kWidth = sizeof(Channels) / sizeof(float);
constexpr std::size_t kSide = 6;

template <std::size_t Columns>
using Matrix = std::array<std::array<float, Columns>, kSide>;

// Each takes a line of a patch to the points 0, 1, -1, 2, -2 and infinity.
constexpr Matrix<6> kOfInput{{{4, 0, -5, 0, 1, 0},
                              {0, -4, -4, 1, 1, 0},
                              {0, 4, -4, -1, 1, 0},
                              {0, -2, -1, 2, 1, 0},
                              {0, 2, -1, -2, 1, 0},
                              {0, 4, 0, -5, 0, 1}}};
constexpr Matrix<3> kOfFilter{{{1.0F / 4, 0, 0},
                               {-1.0F / 6, -1.0F / 6, -1.0F / 6},
                               {-1.0F / 6, 1.0F / 6, -1.0F / 6},
                               {1.0F / 24, 1.0F / 12, 1.0F / 6},
                               {1.0F / 24, -1.0F / 12, 1.0F / 6},
                               {0, 0, 1}}};
constexpr Matrix<4> kOfOutput{
    {{1, 0, 0, 0}, {1, 1, 1, 1}, {1, -1, 1, -1}, {1, 2, 4, 8}, {1, -2, 4, -8}, {0, 0, 0, 1}}};

[[gnu::always_inline]] inline Channels& channels_at(float* floats) {
  return *reinterpret_cast<Channels*>(floats);
}

/// One line times `matrix`, or times its transpose. Unrolled, the zeros and ones cost nothing.
template <const auto& matrix, bool transposes, class Read, class Write>
[[gnu::always_inline]] inline void multiply(const Read& read, const Write& write) {
  constexpr std::size_t kFrom = transposes ? kSide : matrix[0].size();
  constexpr std::size_t kTo = transposes ? matrix[0].size() : kSide;
  Channels line[kFrom];  // std::array would drop the attributes of the type
#pragma GCC unroll 6
  for (std::size_t from = 0; from < kFrom; ++from) line[from] = channels_at(read(from));
#pragma GCC unroll 6
  for (std::size_t to = 0; to < kTo; ++to) {
    Channels sum = -Channels{};  // adding to minus zero is no operation
#pragma GCC unroll 6
    for (std::size_t from = 0; from < kFrom; ++from) {
      const float factor = transposes ? matrix[from][to] : matrix[to][from];
      if (factor != 0) sum += line[from] * factor;
    }
    write(to, sum);
  }
}

/// Transforms the columns of a square of places, and then its rows.
template <const auto& matrix, bool transposes, class From, class To>
[[gnu::always_inline]] inline void transform(const From& from, const To& to, std::int64_t channels,
                                             bool adds) {
  constexpr std::size_t kFrom = transposes ? kSide : matrix[0].size();
  constexpr std::size_t kTo = transposes ? matrix[0].size() : kSide;
  // Whole cache lines are read and written at once, as the places share few sets of the cache.
  alignas(64) std::array<float, kTo * kFrom * kTileLanes> between;
  for (std::int64_t first = 0; first < channels; first += kTileLanes) {
    for (std::size_t column = 0; column < kFrom; ++column) {
      for (std::int64_t lane = 0; lane < kTileLanes; lane += kWidth) {
        multiply<matrix, transposes>(
            [&](std::size_t row) { return from[(row * kFrom) + column] + first + lane; },
            [&](std::size_t row, const Channels& sum) {
              channels_at(&between[(((row * kFrom) + column) * kTileLanes) + lane]) = sum;
            });
      }
    }
    for (std::size_t row = 0; row < kTo; ++row) {
      for (std::int64_t lane = 0; lane < kTileLanes; lane += kWidth) {
        multiply<matrix, transposes>(
            [&](std::size_t column) {
              return &between[(((row * kFrom) + column) * kTileLanes) + lane];
            },
            [&](std::size_t column, const Channels& sum) {
              Channels& place = channels_at(to[(row * kTo) + column] + first + lane);
              place = adds ? place + sum : sum;
            });
      }
    }
  }
}

template <const auto& matrix, bool is_adjoint>
[[gnu::always_inline]] inline void for_each_tile(const Tiling& tiling, float* image, float* tiles) {
  constexpr std::int64_t kPatch = matrix[0].size();
  constexpr std::int64_t kMargin = kPatch > kTileSide ? 1 : 0;
  std::vector<float> outside(tiling.channels);  // zeros to read, or scrap to write
  std::array<float*, kPatch * kPatch> pixels;
  std::array<float*, kPoints> points;
  for (std::int64_t top = 0; top < tiling.height; top += kTileSide) {
    for (std::int64_t left = 0; left < tiling.width; left += kTileSide, tiles += tiling.channels) {
      for (std::int64_t i = 0; i < kPatch * kPatch; ++i) {
        const std::int64_t y = top + (i / kPatch) - kMargin;
        const std::int64_t x = left + (i % kPatch) - kMargin;
        const bool is_inside = y >= 0 && y < tiling.height && x >= 0 && x < tiling.width;
        pixels[i] =
            is_inside ? image + (((y * tiling.width) + x) * tiling.channels) : outside.data();
      }
      for (std::int64_t i = 0; i < kPoints; ++i) points[i] = tiles + (i * tiling.point_stride);
      if constexpr (is_adjoint) {
        transform<matrix, true>(points, pixels, tiling.channels, /*adds=*/kMargin > 0);
      } else {
        transform<matrix, false>(pixels, points, tiling.channels, /*adds=*/false);
      }
    }
  }
}

template <bool is_adjoint>
[[gnu::always_inline]] inline void transform_image(const Tiling& tiling, float* image,
                                                   float* tiles) {
  if (tiling.what == Tiled::kInput)
    return for_each_tile<kOfInput, is_adjoint>(tiling, image, tiles);
  if (tiling.what == Tiled::kFilter)
    return for_each_tile<kOfFilter, is_adjoint>(tiling, image, tiles);
  for_each_tile<kOfOutput, is_adjoint>(tiling, image, tiles);
}

}  // namespace

DTRAIN_VECTORISED void to_tiles(const Tiling& tiling, const float* image, float* tiles) {
  transform_image<false>(tiling, const_cast<float*>(image), tiles);
}

DTRAIN_VECTORISED void from_tiles(const Tiling& tiling, const float* tiles, float* image) {
  transform_image<true>(tiling, image, const_cast<float*>(tiles));
}

}  // namespace dtrain::detail::kernels
