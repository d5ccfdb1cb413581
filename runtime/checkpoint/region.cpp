#include "runtime/checkpoint/region.h"

#include <algorithm>
#include <numeric>
#include <ranges>

namespace dtrain::runtime {
namespace {

/// Elements that follow each other in the whole tensor.
struct Run {
  std::int64_t first = 0;
  std::int64_t count = 0;
};

std::vector<Run> runs_of(const Shape& whole, const Region& region) {
  if (count_elements(region.shape) == 0) return {};
  if (region.shape.size() == 1) return {{region.offset[0], region.shape[0]}};

  // Inner dimensions that the box covers completely make one run with the next one out.
  std::size_t cut = whole.size() - 1;
  std::int64_t stride = 1;
  while (cut > 0 && region.shape[cut] == whole[cut]) stride *= whole[cut--];
  std::vector<Run> runs{{region.offset[cut] * stride, region.shape[cut] * stride}};
  for (std::size_t dim = cut; dim-- > 0;) {
    stride *= whole[dim + 1];
    const std::vector<Run> inner = std::exchange(runs, {});
    for (std::int64_t index = 0; index < region.shape[dim]; ++index) {
      for (const Run& run : inner)
        runs.push_back({run.first + ((region.offset[dim] + index) * stride), run.count});
    }
  }
  return runs;
}

/// From a region's first element to its last.
Run span_of(const Shape& whole, const Region& region) {
  if (region.shape.size() == 1) return {region.offset[0], region.shape[0]};
  Run span;
  for (std::size_t dim = 0; dim < whole.size(); ++dim) {
    span = {(span.first * whole[dim]) + region.offset[dim],
            (span.count * whole[dim]) + region.shape[dim] - 1};
  }
  return {span.first, span.count + 1};
}

bool fits(std::int64_t offset, std::int64_t extent, std::int64_t room) {
  return offset >= 0 && extent >= 0 && offset <= room && extent <= room - offset;
}

}  // namespace

Region Region::all_of(const TensorType& tensor) { return range(0, count_elements(tensor.shape)); }

std::int64_t count_elements(const Shape& shape) {
  return std::accumulate(shape.begin(), shape.end(), std::int64_t{1}, std::multiplies());
}

std::uint64_t count_bytes(const TensorType& tensor, const Region& region) {
  return static_cast<std::uint64_t>(count_elements(region.shape)) * size_of(tensor.element);
}

bool is_valid(const TensorType& tensor, const Region& region) {
  const auto& [element, shape, order] = tensor;
  const auto dims = std::views::iota(std::int64_t{0}, std::ssize(shape));
  if (!formats::is_possible(element, shape) || region.offset.size() != region.shape.size() ||
      (!order.empty() && !std::ranges::is_permutation(order, dims)))
    return false;
  if (region.shape.size() == 1)
    return fits(region.offset[0], region.shape[0], count_elements(shape));
  return order.empty() && !shape.empty() && region.shape.size() == shape.size() &&
         std::ranges::all_of(dims, [&](std::size_t dim) {
           return fits(region.offset[dim], region.shape[dim], tensor.shape[dim]);
         });
}

bool may_overlap(const TensorType& tensor, const Region& first, const Region& second) {
  const auto meet = [](Run one, Run other) {
    return std::max(one.first, other.first) <
           std::min(one.first + one.count, other.first + other.count);
  };
  if (first.shape.size() != second.shape.size())
    return meet(span_of(tensor.shape, first), span_of(tensor.shape, second));
  return std::ranges::all_of(std::views::iota(0UL, first.shape.size()), [&](std::size_t dim) {
    return meet({first.offset[dim], first.shape[dim]}, {second.offset[dim], second.shape[dim]});
  });
}

std::vector<Overlap> find_overlaps(const TensorType& tensor, const Region& first,
                                   const Region& second) {
  const std::vector<Run> firsts = runs_of(tensor.shape, first);
  const std::vector<Run> seconds = runs_of(tensor.shape, second);
  std::vector<Overlap> overlaps;
  std::int64_t before_one = 0;
  std::int64_t before_other = 0;
  for (auto one = firsts.begin(), other = seconds.begin();
       one != firsts.end() && other != seconds.end();) {
    const std::int64_t begin = std::max(one->first, other->first);
    const std::int64_t end = std::min(one->first + one->count, other->first + other->count);
    if (begin < end) {
      overlaps.push_back(
          {before_one + begin - one->first, before_other + begin - other->first, end - begin});
    }
    if (end == one->first + one->count) {
      before_one += (one++)->count;
    } else {
      before_other += (other++)->count;
    }
  }
  return overlaps;
}

}  // namespace dtrain::runtime
