#include "dtrain/nn/winograd.h"

#include <ATen/Parallel.h>
#include <torch/csrc/autograd/custom_function.h>

#include "dtrain/nn/products.h"
#include "dtrain/nn/winograd_kernels.h"

namespace dtrain::detail {
namespace {

using kernels::Tiled;

constexpr auto kChannelsLast = at::MemoryFormat::ChannelsLast;

std::int64_t tiles_of_each(const at::Tensor& images) {
  const auto along = [&](int dim) {
    return (images.size(dim) + kernels::kTileSide - 1) / kernels::kTileSide;
  };
  return along(2) * along(3);
}

/// Calls `pass(tiling, image, its_tiles)` for each image.
template <class Pass>
void match_tiles(Tiled what, const at::Tensor& images, const at::Tensor& tiles, const Pass& pass) {
  const kernels::Tiling tiling{what, images.size(2), images.size(3), images.size(1),
                               tiles.stride(0)};
  auto* const first_image = static_cast<float*>(images.data_ptr());
  auto* const first_tile = static_cast<float*>(tiles.data_ptr());
  const std::int64_t image_floats = images.numel() / images.size(0);
  const std::int64_t tile_floats = tiles_of_each(images) * tiling.channels;
  at::parallel_for(0, images.size(0), 1, [&](std::int64_t begin, std::int64_t end) {
    for (std::int64_t i = begin; i < end; ++i)
      pass(tiling, first_image + (i * image_floats), first_tile + (i * tile_floats));
  });
}

at::Tensor tiled(Tiled what, const at::Tensor& images) {
  at::Tensor tiles =
      images.new_empty({kernels::kPoints, images.size(0) * tiles_of_each(images), images.size(1)});
  match_tiles(what, images, tiles, kernels::to_tiles);
  return tiles;
}

void untile(Tiled what, const at::Tensor& tiles, const at::Tensor& images) {
  if (what == Tiled::kInput) images.zero_();
  match_tiles(what, images, tiles, [](const auto& tiling, float* image, const float* from) {
    kernels::from_tiles(tiling, from, image);
  });
}

/// Enough to keep the products efficient and the threads busy, and few enough for the cache.
std::int64_t images_at_once(const at::Tensor& images) {
  constexpr std::int64_t kTiles = 192;
  return std::max<std::int64_t>((kTiles + tiles_of_each(images) - 1) / tiles_of_each(images),
                                at::get_num_threads());
}

struct WinogradFunction : torch::autograd::Function<WinogradFunction> {
  static at::Tensor forward(torch::autograd::AutogradContext* context, const at::Tensor& x,
                            const at::Tensor& weight) {
    const at::Tensor filters = tiled(Tiled::kFilter, weight);
    at::Tensor y =
        at::empty({x.size(0), weight.size(0), x.size(2), x.size(3)}, x.options(), kChannelsLast);
    const std::int64_t step = images_at_once(x);
    for (std::int64_t first = 0; first < x.size(0); first += step) {
      untile(Tiled::kOutput,
             product(tiled(Tiled::kInput, x.slice(0, first, first + step)), filters.mT()),
             y.slice(0, first, first + step));
    }
    context->save_for_backward({x, filters});
    return y;
  }

  static torch::autograd::variable_list backward(torch::autograd::AutogradContext* context,
                                                 const torch::autograd::variable_list& gradients) {
    const auto saved = context->get_saved_variables();
    const at::Tensor& x = saved[0];
    const at::Tensor dy = gradients[0].contiguous(kChannelsLast);
    const at::Tensor dx = context->needs_input_grad(0) ? at::empty_like(x) : at::Tensor();
    at::Tensor of_filters;
    const std::int64_t step = images_at_once(x);
    for (std::int64_t first = 0; first < x.size(0); first += step) {
      const at::Tensor of_tiles = tiled(Tiled::kOutput, dy.slice(0, first, first + step));
      if (dx.defined())
        untile(Tiled::kInput, product(of_tiles, saved[1]), dx.slice(0, first, first + step));
      if (!context->needs_input_grad(1)) continue;
      const at::Tensor part =
          product(of_tiles.mT(), tiled(Tiled::kInput, x.slice(0, first, first + step)));
      of_filters = first == 0 ? part : of_filters.add_(part);
    }
    if (!of_filters.defined()) return {dx, {}};
    const at::Tensor of_weight =
        at::empty({dy.size(1), x.size(1), 3, 3}, x.options(), kChannelsLast);
    untile(Tiled::kFilter, of_filters, of_weight);
    return {dx, of_weight};
  }
};

}  // namespace

bool suits_winograd(const at::Tensor& images, const at::Tensor& weight) {
  // On smaller images, transforming the filters costs what the products save.
  constexpr std::int64_t kShortestSide = 12;
  return is_for_own_kernels(images) && std::min(images.size(2), images.size(3)) >= kShortestSide &&
         weight.size(2) == 3 && weight.size(3) == 3 && weight.size(0) % kernels::kTileLanes == 0 &&
         weight.size(1) % kernels::kTileLanes == 0;
}

at::Tensor winograd_convolution(const at::Tensor& images, const at::Tensor& weight) {
  return WinogradFunction::apply(images.contiguous(kChannelsLast),
                                 weight.contiguous(kChannelsLast));
}

}  // namespace dtrain::detail
