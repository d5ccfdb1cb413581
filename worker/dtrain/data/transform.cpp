#include "dtrain/data/transform.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>
#include <span>

#include "dtrain/error.h"
#include "dtrain/tensors.h"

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

/// The random choices for one view of one image.
class View {
 public:
  View(const Transform& transform, const at::Tensor& images)
      : rows(images.size(2)), columns(images.size(3)), transform_(transform) {}

  bool crops() const { return transform_.min_area < 1; }

  /// Draws the choices for each view of each sample in turn, and calls `visit(sample)`.
  template <class Visit>
  void for_each(const at::Tensor& indices, std::int64_t epoch, const Visit& visit) {
    const auto index_of = indices.accessor<std::int64_t, 1>();
    for (std::int64_t sample = 0; sample < index_of.size(0); ++sample) {
      for (std::uint64_t view = 0; std::cmp_less(view, transform_.views); ++view) {
        draw({transform_.seed, static_cast<std::uint64_t>(epoch),
              static_cast<std::uint64_t>(index_of[sample]), view});
        visit(sample);
      }
    }
  }

  std::vector<Tap> rows;
  std::vector<Tap> columns;
  float brightness = 1;
  float contrast = 1;

 private:
  void draw(SampleRandom random) {
    const double area = random.between(transform_.min_area, 1);
    const double aspect = std::pow(4.0 / 3, random.between(-1, 1) * (crops() ? 1 : 0));
    plan_axis(rows, std::min(std::sqrt(area / aspect), 1.0), transform_.pad, random);
    plan_axis(columns, std::min(std::sqrt(area * aspect), 1.0), transform_.pad, random);
    if (random.between(0, 1) < 0.5 && transform_.flip) std::ranges::reverse(columns);
    brightness = static_cast<float>(random.between(0.6, 1.4));
    contrast = static_cast<float>(random.between(0.6, 1.4));
  }

  const Transform& transform_;
};

float* copy_row(const float* plane, const Tap& row, const std::vector<Tap>& columns, float* out) {
  const float* const line = plane + (row.low * std::ssize(columns));
  for (const Tap& column : columns) *out++ = line[column.low] * column.low_weight * row.low_weight;
  return out;
}

float* mix_row(const float* plane, const Tap& row, const std::vector<Tap>& columns, float* out) {
  const float* const upper = plane + (row.low * std::ssize(columns));
  const float* const lower = plane + (row.high * std::ssize(columns));
  for (const auto& [left, right, left_weight, right_weight] : columns) {
    *out++ = (row.low_weight * ((upper[left] * left_weight) + (upper[right] * right_weight))) +
             (row.high_weight * ((lower[left] * left_weight) + (lower[right] * right_weight)));
  }
  return out;
}

bool is_random(const Transform& transform) {
  return transform.min_area < 1 || transform.pad > 0 || transform.flip || transform.jitter ||
         transform.views > 1;
}

/// This and the next return [samples * views, channels, height, width].
at::Tensor augment_in_loops(const Transform& transform, const at::Tensor& images,
                            const at::Tensor& indices, std::int64_t epoch) {
  at::Tensor result =
      at::empty({images.size(0) * transform.views, images.size(1), images.size(2), images.size(3)},
                at::kFloat);
  auto* out = result.data_ptr<float>();
  View view(transform, images);
  view.for_each(indices, epoch, [&](std::int64_t sample) {
    float* const first = out;
    for (std::int64_t channel = 0; channel < images.size(1); ++channel) {
      const float* const plane =
          images.const_data_ptr<float>() +
          (((sample * images.size(1)) + channel) * images.size(2) * images.size(3));
      for (const Tap& row : view.rows)
        out = (view.crops() ? mix_row : copy_row)(plane, row, view.columns, out);
    }
    if (!transform.jitter) return;
    const float grey = std::reduce(first, out) / static_cast<float>(out - first);
    for (float& value : std::span(first, out))
      value = view.brightness * (grey + (view.contrast * (value - grey)));
  });
  return result;
}

at::Tensor augment_by_operators(const Transform& transform, const at::Tensor& images,
                                const at::Tensor& indices, std::int64_t epoch) {
  const std::int64_t height = images.size(2);
  const std::int64_t width = images.size(3);
  // All choices travel in one copy: four numbers for each row, for each column and for the jitter.
  const at::Tensor drawn =
      at::empty({images.size(0) * transform.views, height + width + 1, 4}, at::kFloat);
  auto* out = drawn.data_ptr<float>();
  View view(transform, images);
  view.for_each(indices, epoch, [&](std::int64_t /*sample*/) {
    for (const std::vector<Tap>* const taps : {&view.rows, &view.columns}) {
      for (const auto& [low, high, low_weight, high_weight] : *taps)
        out = std::ranges::copy(std::array{static_cast<float>(low), static_cast<float>(high),
                                           low_weight, high_weight},
                                out)
                  .out;
    }
    out = std::ranges::copy(std::array{view.brightness, view.contrast, 0.0F, 0.0F}, out).out;
  });
  const at::Tensor choices = send_to(images.device(), drawn).permute({2, 0, 1}).unsqueeze(2);

  const auto resample = [&](const at::Tensor& x, std::int64_t dim, const at::Tensor& taps) {
    const auto neighbour = [&](int side) {
      return x.gather(dim, taps[side].to(at::kLong).expand_as(x)) * taps[2 + side];
    };
    return view.crops() ? neighbour(0).add_(neighbour(1)) : neighbour(0);
  };
  at::Tensor x = images.unsqueeze(1).expand({-1, transform.views, -1, -1, -1}).flatten(0, 1);
  x = resample(x, 3, choices.narrow(3, height, width).unsqueeze(3));
  x = resample(x, 2, choices.narrow(3, 0, height).unsqueeze(4));
  if (!transform.jitter) return x;
  const at::Tensor jitter = choices.narrow(3, height + width, 1).unsqueeze(4);
  const at::Tensor grey = x.mean({1, 2, 3}, /*keepdim=*/true);
  return x.sub_(grey).mul_(jitter[1]).add_(grey).mul_(jitter[0]);
}

at::Tensor along_channels(const std::vector<double>& values, const at::Tensor& samples) {
  std::vector<std::int64_t> shape(samples.dim(), 1);
  shape.at(1) = std::ssize(values);
  return send_to(samples.device(), at::tensor(values, at::kDouble).to(at::kFloat).view(shape));
}

at::Tensor transformed(const Transform& transform, const at::Tensor& stored,
                       const at::Tensor& indices, std::int64_t epoch,
                       decltype(augment_in_loops) augment) {
  const std::vector<std::int64_t>& size = transform.resize;
  at::Tensor x = stored.to(at::kFloat).contiguous();
  if (stored.scalar_type() == at::kByte) x.div_(255);
  if (!size.empty()) x = resize_images(x, size.front(), size.back()).contiguous();
  if (is_random(transform)) x = augment(transform, x, indices, epoch);
  if (!transform.mean.empty()) x.sub_(along_channels(transform.mean, x));
  if (!transform.std.empty()) x.div_(along_channels(transform.std, x));
  return transform.views == 1 ? x : x.unflatten(0, {stored.size(0), transform.views});
}

}  // namespace

bool Transform::changes_samples() const {
  return is_random(*this) || !resize.empty() || !mean.empty() || !std.empty();
}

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
  return transformed(*this, stored, indices, epoch, augment_in_loops);
}

at::Tensor Transform::apply_by_operators(const at::Tensor& stored, const at::Tensor& indices,
                                         std::int64_t epoch) const {
  return transformed(*this, stored, indices, epoch, augment_by_operators);
}

at::Tensor resize_images(const at::Tensor& images, std::int64_t height, std::int64_t width) {
  if (images.size(2) == height && images.size(3) == width) return images;
  return at::_upsample_bilinear2d_aa(images, {height, width}, /*align_corners=*/false);
}

}  // namespace dtrain
