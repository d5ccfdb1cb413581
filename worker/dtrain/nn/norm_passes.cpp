#include "dtrain/nn/norm_passes.h"

#include <ATen/OpMathType.h>
#include <ATen/Parallel.h>

#include "dtrain/nn/norm_kernels.h"

namespace dtrain::detail {
namespace {

class OperatorPasses final : public NormPasses {
 public:
  explicit OperatorPasses(const at::Tensor& input)
      : type_(at::toOpMathType(input.scalar_type())), channel_shape_(input.dim(), 1) {
    channel_shape_[1] = input.size(1);
    for (std::int64_t dim = 0; dim < input.dim(); ++dim) {
      if (dim != 1) other_dims_.push_back(dim);
    }
  }

  at::Tensor moments(const at::Tensor& x) override {
    if (x.numel() == 0) return x.new_zeros({2, x.size(1)}, at::kDouble);
    // The variance comes first, as a sum of squares in single precision would cancel.
    const auto [variance, mean] = at::var_mean(x.to(type_), other_dims_, /*unbiased=*/false);
    centre_ = mean.to(at::kDouble);
    return at::stack({centre_, variance.to(at::kDouble) + centre_.square()}) *
           (x.numel() / x.size(1));
  }

  at::Tensor normalize(const at::Tensor& x, const at::Tensor& scale,
                       const at::Tensor& shift) override {
    scale_ = scale;
    return (x * per_channel(scale)).add_(per_channel(shift)).to(x.scalar_type());
  }

  at::Tensor gradient_moments(const at::Tensor& x, const at::Tensor& dy) override {
    dy_ = dy;
    if (x.numel() == 0) return x.new_zeros({2, x.size(1)}, at::kDouble);
    const at::Tensor plain = dy.sum(other_dims_, false, at::kDouble);
    const at::Tensor centred =
        (x - per_channel(centre_)).mul_(dy).sum(other_dims_, false, at::kDouble);
    return at::stack({plain, centred + (plain * centre_)});
  }

  at::Tensor input_gradient(const at::Tensor& x, const at::Tensor& slope,
                            const at::Tensor& offset) override {
    return (x * per_channel(slope))
        .add_(per_channel(offset))
        .addcmul_(std::exchange(dy_, {}).to(type_), per_channel(scale_))
        .to(x.scalar_type());
  }

 private:
  at::Tensor per_channel(const at::Tensor& values) const {
    return values.to(type_).view(channel_shape_);
  }

  at::ScalarType type_;
  std::vector<std::int64_t> channel_shape_;
  std::vector<std::int64_t> other_dims_;
  at::Tensor centre_;
  at::Tensor scale_;
  at::Tensor dy_;
};

/// Each kernel takes one image at a time, so threads can share them without changing any sum.
class KernelPasses final : public NormPasses {
 public:
  explicit KernelPasses(AfterNorm after) : after_(after) {}

  at::Tensor moments(const at::Tensor& x) override {
    return sum_over_images(x, [&](std::int64_t image, double* sums) {
      kernels::add_moments(shape_of(x), of(x, image), sums);
    });
  }

  at::Tensor normalize(const at::Tensor& x, const at::Tensor& scale,
                       const at::Tensor& shift) override {
    scale_ = scale.to(at::kFloat);
    shift_ = shift.to(at::kFloat);
    if (pools()) {
      picked_ = at::empty({x.size(0), x.size(1), x.size(2) / 2, x.size(3) / 2}, x.options(),
                          at::MemoryFormat::ChannelsLast);
    }
    const at::Tensor& source = pools() ? picked_ : x;
    at::Tensor y = at::empty_like(source, at::MemoryFormat::ChannelsLast);
    const kernels::Affine forward = affine();
    for_each_image(x, [&](std::int64_t image) {
      if (pools())
        kernels::pick_for_pooling(shape_of(x), of(x, image), forward.scale, of(picked_, image));
      kernels::normalize(shape_of(source), of(source, image), forward, of(y, image));
    });
    return y;
  }

  at::Tensor gradient_moments(const at::Tensor& x, const at::Tensor& dy) override {
    dy_ = dy.contiguous(at::MemoryFormat::ChannelsLast);
    const at::Tensor& source = pools() ? picked_ : x;
    const kernels::Affine forward = affine();
    return sum_over_images(x, [&](std::int64_t image, double* sums) {
      kernels::add_gradient_moments(shape_of(source), of(source, image), of(dy_, image), forward,
                                    sums);
    });
  }

  at::Tensor input_gradient(const at::Tensor& x, const at::Tensor& slope,
                            const at::Tensor& offset) override {
    const at::Tensor both = at::stack({slope, offset}).to(at::kFloat);
    const kernels::Correction correction{of(both, 0), of(both, 1)};
    const kernels::Affine forward = affine();
    const at::Tensor dy = std::exchange(dy_, {});
    at::Tensor dx = at::empty_like(x, at::MemoryFormat::ChannelsLast);
    for_each_image(x, [&](std::int64_t image) {
      if (pools()) {
        kernels::pooled_input_gradient(shape_of(x), of(x, image), of(picked_, image), of(dy, image),
                                       forward, correction, of(dx, image));
      } else {
        kernels::input_gradient(shape_of(x), of(x, image), of(dy, image), forward, correction,
                                of(dx, image));
      }
    });
    return dx;
  }

 private:
  bool pools() const { return after_ == AfterNorm::kReluAndMaxPool2; }

  kernels::Affine affine() const {
    return {scale_.const_data_ptr<float>(), shift_.const_data_ptr<float>(),
            after_ != AfterNorm::kNothing};
  }

  static kernels::Shape shape_of(const at::Tensor& images) {
    return {images.size(2) * images.size(3), images.size(1), images.size(3)};
  }

  static float* of(const at::Tensor& images, std::int64_t image) {
    return static_cast<float*>(images.data_ptr()) + (image * (images.numel() / images.size(0)));
  }

  template <class Pass>
  static void for_each_image(const at::Tensor& x, const Pass& pass) {
    const std::int64_t grain =
        1 + (at::internal::GRAIN_SIZE / c10::multiply_integers(x.sizes().slice(1)));
    at::parallel_for(0, x.size(0), grain, [&](std::int64_t begin, std::int64_t end) {
      for (std::int64_t image = begin; image < end; ++image) pass(image);
    });
  }

  template <class Pass>
  static at::Tensor sum_over_images(const at::Tensor& x, const Pass& pass) {
    const at::Tensor sums = at::zeros({x.size(0), 2, x.size(1)}, at::kDouble);
    auto* const first = sums.data_ptr<double>();
    for_each_image(x, [&](std::int64_t image) { pass(image, first + (image * 2 * x.size(1))); });
    return sums.sum(0);
  }

  AfterNorm after_;
  at::Tensor scale_;
  at::Tensor shift_;
  at::Tensor picked_;
  at::Tensor dy_;
};

}  // namespace

bool NormPasses::has_kernels_for(const at::Tensor& input) {
  return input.is_cpu() && input.scalar_type() == at::kFloat && input.dim() == 4 &&
         input.numel() > 0 && input.size(1) % kernels::kLanes == 0 &&
         input.is_contiguous(at::MemoryFormat::ChannelsLast);
}

AfterNorm NormPasses::fusable(const at::Tensor& input, AfterNorm wanted) {
  if (!has_kernels_for(input)) return AfterNorm::kNothing;
  const bool is_even = input.size(2) % 2 == 0 && input.size(3) % 2 == 0;
  return is_even ? wanted : std::min(wanted, AfterNorm::kRelu);
}

std::shared_ptr<NormPasses> NormPasses::make(const at::Tensor& input, AfterNorm after) {
  if (has_kernels_for(input)) return std::make_shared<KernelPasses>(after);
  return std::make_shared<OperatorPasses>(input);
}

}  // namespace dtrain::detail
