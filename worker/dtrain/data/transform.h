#pragma once

#include <cstdint>
#include <vector>

#include <ATen/core/Tensor.h>

namespace dtrain {

/// What is done to stored samples, in the order below. Every random choice is a function of the
/// seed, the epoch and the sample's index, so it is the same on any rank and in any batch.
struct Transform {
  std::vector<std::int64_t> resize;  ///< [height, width], one number for both, or empty.
  double min_area = 1;       ///< Below 1, a random part of at least this share fills the image.
  std::int64_t pad = 0;      ///< Moves the image by up to this many pixels, over black.
  bool flip = false;         ///< Mirrors half of the images.
  bool jitter = false;       ///< Changes brightness and contrast by up to 40%.
  std::vector<double> mean;  ///< Each has a value for every channel, one for all, or none.
  std::vector<double> std;
  std::int64_t views = 1;  ///< With more, a batch is [samples, views, ...], each drawn by itself.
  std::uint64_t seed = 0;

  /// Whether it does more than make floats of them.
  bool changes_samples() const;

  /// Throws InputError.
  void check_fits(const std::vector<std::int64_t>& sample_shape) const;

  std::vector<std::int64_t> shape_from(std::vector<std::int64_t> sample_shape) const;

  /// Returns float32, and may reuse the memory of `stored`.
  at::Tensor apply(const at::Tensor& stored, const at::Tensor& indices, std::int64_t epoch) const;

  /// The same choices, carried out by tensor operators on the device that `stored` is on. The host
  /// only draws them, and does not wait for the device.
  at::Tensor apply_by_operators(const at::Tensor& stored, const at::Tensor& indices,
                                std::int64_t epoch) const;
};

/// Bilinear with antialiasing, as in Pillow. `images` is [samples, channels, height, width].
at::Tensor resize_images(const at::Tensor& images, std::int64_t height, std::int64_t width);

}  // namespace dtrain
