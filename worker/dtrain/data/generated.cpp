#include "dtrain/data/generated.h"

#include <algorithm>
#include <cmath>
#include <numbers>
#include <random>

#include <ATen/ATen.h>

namespace dtrain {
namespace {

constexpr std::int64_t kSide = 28;
constexpr std::int64_t kClasses = 10;

// The standard fixes mt19937's output but not its distributions, so scale it here.
double uniform(std::mt19937& random, double low, double high) {
  return low + ((high - low) * static_cast<double>(random()) * 0x1p-32);
}

void draw_bar(std::uint8_t* pixels, std::int64_t label, std::mt19937& random) {
  const double angle =
      std::numbers::pi * (static_cast<double>(label) + uniform(random, -0.3, 0.3)) / kClasses;
  const double cosine = std::cos(angle);
  const double sine = std::sin(angle);
  const double centre_x = uniform(random, 11.5, 15.5);
  const double centre_y = uniform(random, 11.5, 15.5);
  const double half_length = uniform(random, 8, 12);
  const double brightness = uniform(random, 130, 205);
  for (int y = 0; y < kSide; ++y) {
    for (int x = 0; x < kSide; ++x) {
      const double along = ((x - centre_x) * cosine) + ((y - centre_y) * sine);
      const double across = ((y - centre_y) * cosine) - ((x - centre_x) * sine);
      const double ink = std::min(half_length - std::abs(along), 2 - std::abs(across));
      *pixels++ = static_cast<std::uint8_t>((brightness * std::clamp(ink, 0.0, 1.0)) +
                                            uniform(random, 0, 50));
    }
  }
}

TensorDataset generate(std::int64_t samples, std::uint32_t seed) {
  std::mt19937 random(seed);
  const at::Tensor images = at::empty({samples, 1, kSide, kSide}, at::kByte);
  const at::Tensor labels = at::empty({samples}, at::kLong);
  for (std::int64_t i = 0; i < samples; ++i) {
    labels.data_ptr<std::int64_t>()[i] = i % kClasses;
    draw_bar(images.data_ptr<std::uint8_t>() + (i * kSide * kSide), i % kClasses, random);
  }
  return {images, labels};
}

}  // namespace

DataSplits generate_data(std::int64_t train_samples, std::int64_t test_samples) {
  return {generate(train_samples, 1), generate(test_samples, 2), kClasses};
}

}  // namespace dtrain
