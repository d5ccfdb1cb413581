#include "dtrain/data/transform.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <span>

#include <ATen/ATen.h>

#include "dtrain/error.h"

namespace dtrain {
namespace {

/// SplitMix64: small enough to seed afresh for each sample.
class SampleRandom {
 public:
  SampleRandom(std::initializer_list<std::uint64_t> keys) {
    for (const std::uint64_t key : keys) state_ = next() ^ key;
  }

  double between(double low, double high) {
    return low + ((high - low) * static_cast<double>(next() >> 11) * 0x1p-53);
  }

  /// From -`reach` to `reach`.
  std::int64_t within(std::int64_t reach) {
    return static_cast<std::int64_t>(next() % static_cast<std::uint64_t>((2 * reach) + 1)) - reach;
  }

 private:
  std::uint64_t next() {
    std::uint64_t z = state_ += 0x9E3779B97F4A7C15;
    z = (z ^ (z >> 30)) * 0xBF58476D1CE4E5B9;
    z = (z ^ (z >> 27)) * 0x94D049BB133111EB;
    return z ^ (z >> 31);
  }

  std::uint64_t state_ = 0;
};

/// The two neighbours along one axis that an output pixel is mixed from.
struct Tap {
  std::int64_t low = 0;
  std::int64_t high = 0;
  float low_weight = 0;  // both are 0 in the padding
  float high_weight = 0;
};

/// Stretches a random `share` of the axis over all of it, and then moves that.
void plan_axis(std::vector<Tap>& taps, double share, std::int64_t pad, SampleRandom& random) {
  const std::int64_t length = std::ssize(taps);
  const auto last = static_cast<double>(length - 1);
  const double start = random.between(0, (1 - share) * static_cast<double>(length));
  const std::int64_t shift = random.within(pad);
  std::ranges::fill(taps, Tap{});
  for (std::int64_t i = std::max<std::int64_t>(-shift, 0); i < std::min(length, length - shift);
       ++i) {
    const double at =
        std::clamp(start + ((static_cast<double>(i + shift) + 0.5) * share) - 0.5, 0.0, last);
    const auto low = static_cast<std::int64_t>(at);
    const auto beyond = static_cast<float>(at - std::floor(at));
    taps[i] = {low, std::min(low + 1, length - 1), 1 - beyond, beyond};
  }
}

class Augmenter {
 public:
  Augmenter(const Transform& transform, const at::Tensor& images)
      : transform_(transform),
        channels_(images.size(1)),
        rows_(images.size(2)),
        columns_(images.size(3)) {}

  void draw(const float* source, std::span<float> image, SampleRandom random) {
    const bool crops = transform_.min_area < 1;
    const double area = random.between(transform_.min_area, 1);
    const double aspect = std::pow(4.0 / 3, random.between(-1, 1) * (crops ? 1 : 0));
    plan_axis(rows_, std::min(std::sqrt(area / aspect), 1.0), transform_.pad, random);
    plan_axis(columns_, std::min(std::sqrt(area * aspect), 1.0), transform_.pad, random);
    if (random.between(0, 1) < 0.5 && transform_.flip) std::ranges::reverse(columns_);

    float* out = image.data();
    for (std::int64_t channel = 0; channel < channels_; ++channel) {
      for (const Tap& row : rows_)
        out = crops ? mix_row(source, row, out) : copy_row(source, row, out);
      source += rows_.size() * columns_.size();
    }
    if (transform_.jitter) jitter(image, random);
  }

 private:
  float* copy_row(const float* plane, const Tap& row, float* out) const {
    const float* const line = plane + (row.low * std::ssize(columns_));
    for (const Tap& column : columns_)
      *out++ = line[column.low] * column.low_weight * row.low_weight;
    return out;
  }

  float* mix_row(const float* plane, const Tap& row, float* out) const {
    const float* const upper = plane + (row.low * std::ssize(columns_));
    const float* const lower = plane + (row.high * std::ssize(columns_));
    for (const auto& [left, right, left_weight, right_weight] : columns_) {
      *out++ = (row.low_weight * ((upper[left] * left_weight) + (upper[right] * right_weight))) +
               (row.high_weight * ((lower[left] * left_weight) + (lower[right] * right_weight)));
    }
    return out;
  }

  static void jitter(std::span<float> image, SampleRandom& random) {
    const auto brightness = static_cast<float>(random.between(0.6, 1.4));
    const auto contrast = static_cast<float>(random.between(0.6, 1.4));
    const float grey = std::reduce(image.begin(), image.end()) / static_cast<float>(image.size());
    for (float& value : image) value = brightness * (grey + (contrast * (value - grey)));
  }

  const Transform& transform_;
  std::int64_t channels_;
  std::vector<Tap> rows_;
  std::vector<Tap> columns_;
};

bool is_random(const Transform& transform) {
  return transform.min_area < 1 || transform.pad > 0 || transform.flip || transform.jitter ||
         transform.views > 1;
}

/// [samples * views, channels, height, width].
at::Tensor augment(const Transform& transform, const at::Tensor& images, const at::Tensor& indices,
                   std::int64_t epoch) {
  at::Tensor result =
      at::empty({images.size(0) * transform.views, images.size(1), images.size(2), images.size(3)},
                at::kFloat);
  const auto values = static_cast<std::size_t>(c10::multiply_integers(images.sizes().slice(1)));
  const auto index_of = indices.accessor<std::int64_t, 1>();
  const auto* source = images.const_data_ptr<float>();
  auto* out = result.data_ptr<float>();
  Augmenter augmenter(transform, images);
  for (std::int64_t sample = 0; sample < images.size(0); ++sample, source += values) {
    for (std::uint64_t view = 0; std::cmp_less(view, transform.views); ++view, out += values) {
      augmenter.draw(source, {out, values},
                     {transform.seed, static_cast<std::uint64_t>(epoch),
                      static_cast<std::uint64_t>(index_of[sample]), view});
    }
  }
  return result;
}

at::Tensor along_channels(const std::vector<double>& values, std::int64_t dimensions) {
  std::vector<std::int64_t> shape(dimensions, 1);
  shape.at(1) = std::ssize(values);
  return at::tensor(values, at::kDouble).to(at::kFloat).view(shape);
}

}  // namespace

void Transform::check_fits(const std::vector<std::int64_t>& sample_shape) const {
  const at::IntArrayRef shape(sample_shape);
  if ((is_random(*this) || !resize.empty()) && shape.size() != 3)
    throw InputError(c10::str(
        "data.resize and data.augment are for images, but the samples have the shape ", shape));
  for (const auto* const values : {&mean, &std}) {
    if (values->empty() ||
        (!shape.empty() && (values->size() == 1 || std::ssize(*values) == shape[0])))
      continue;
    throw InputError(c10::str("data.", values == &mean ? "mean" : "std", " has ", values->size(),
                              " values, but the samples have the shape ", shape,
                              "; give one value, or one for each channel"));
  }
}

std::vector<std::int64_t> Transform::shape_from(std::vector<std::int64_t> sample_shape) const {
  if (resize.empty()) return sample_shape;
  return {sample_shape.at(0), resize.front(), resize.back()};
}

at::Tensor Transform::apply(const at::Tensor& stored, const at::Tensor& indices,
                            std::int64_t epoch) const {
  at::Tensor x = stored.to(at::kFloat).contiguous();
  if (stored.scalar_type() == at::kByte) x.div_(255);
  if (!resize.empty()) x = resize_images(x, resize.front(), resize.back()).contiguous();
  if (is_random(*this)) x = augment(*this, x, indices, epoch);
  if (!mean.empty()) x.sub_(along_channels(mean, x.dim()));
  if (!std.empty()) x.div_(along_channels(std, x.dim()));
  return views == 1 ? x : x.unflatten(0, {stored.size(0), views});
}

at::Tensor resize_images(const at::Tensor& images, std::int64_t height, std::int64_t width) {
  if (images.size(2) == height && images.size(3) == width) return images;
  return at::_upsample_bilinear2d_aa(images, {height, width}, /*align_corners=*/false);
}

}  // namespace dtrain
