#pragma once

#include <cstdint>

// The transforms of Winograd's F(4x4, 3x3) and their adjoints, on channels-last floats. See Lavin
// and Gray, "Fast Algorithms for Convolutional Neural Networks" (2015). A transformed array is
// [kPoints, tiles, channels].
namespace dtrain::detail::kernels {

inline constexpr std::int64_t kTileSide = 4;
inline constexpr std::int64_t kPoints = 36;

/// The channel count must be a multiple of this.
inline constexpr std::int64_t kTileLanes = 16;

/// A filter is taken as an image of 3x3 pixels that is one tile.
enum class Tiled { kInput, kFilter, kOutput };

struct Tiling {
  Tiled what;
  std::int64_t height;
  std::int64_t width;
  std::int64_t channels;
  std::int64_t point_stride;  ///< The floats from one point to the next in the transformed array.
};

/// From one image to its tiles, which begin at `tiles`.
void to_tiles(const Tiling& tiling, const float* image, float* tiles);

/// The adjoint. The tiles of an input overlap, so they are added to `image`.
void from_tiles(const Tiling& tiling, const float* tiles, float* image);

}  // namespace dtrain::detail::kernels
