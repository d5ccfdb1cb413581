#include "dtrain/shared_memory/reduce.h"

#include <algorithm>
#include <array>
#include <cstdint>

#include "dtrain/runtime/vectorised.h"

namespace dtrain::detail {
namespace {

using Inputs = std::span<const std::byte* const>;

template <class Element, class Wide, class Combine>
[[gnu::always_inline]] inline void fold(Inputs inputs, std::byte* output, std::size_t bytes,
                                        Combine combine) {
  std::array<Wide, 256> block;
  const std::size_t count = bytes / sizeof(Element);
  for (std::size_t start = 0; start < count; start += block.size()) {
    const std::size_t length = std::min(block.size(), count - start);
    const auto* const first = reinterpret_cast<const Element*>(inputs[0]) + start;
    const auto* const second = reinterpret_cast<const Element*>(inputs[1]) + start;
    for (std::size_t i = 0; i < length; ++i) block[i] = combine(first[i], second[i]);
    for (const std::byte* const input : inputs.subspan(2)) {
      const auto* const next = reinterpret_cast<const Element*>(input) + start;
      for (std::size_t i = 0; i < length; ++i) block[i] = combine(block[i], next[i]);
    }
    auto* const result = reinterpret_cast<Element*>(output) + start;
    for (std::size_t i = 0; i < length; ++i) result[i] = static_cast<Element>(block[i]);
  }
}

/// Sums and products are formed in `Ring`, which for integers is unsigned so that they may wrap.
template <class Element, class Wide = Element, class Ring = Wide>
[[gnu::always_inline]] inline void fold_by(Arithmetic::Op op, Inputs inputs, std::byte* output,
                                           std::size_t bytes) {
  switch (op) {
    case Arithmetic::Op::kSum:
      return fold<Element, Ring>(inputs, output, bytes,
                                 [](Ring a, Ring b) { return static_cast<Ring>(a + b); });
    case Arithmetic::Op::kProduct:
      return fold<Element, Ring>(inputs, output, bytes,
                                 [](Ring a, Ring b) { return static_cast<Ring>(a * b); });
    case Arithmetic::Op::kMin:
      return fold<Element, Wide>(inputs, output, bytes,
                                 [](Wide a, Wide b) { return b < a ? b : a; });
    case Arithmetic::Op::kMax:
      return fold<Element, Wide>(inputs, output, bytes,
                                 [](Wide a, Wide b) { return a < b ? b : a; });
  }
}

DTRAIN_VECTORISED void reduce_on_this_cpu(Arithmetic arithmetic, Inputs inputs, std::byte* output,
                                          std::size_t bytes) {
  const Arithmetic::Op op = arithmetic.op;
  switch (arithmetic.type) {
    case c10::kDouble:
      return fold_by<double>(op, inputs, output, bytes);
    case c10::kHalf:
      return fold_by<c10::Half, float>(op, inputs, output, bytes);
    case c10::kBFloat16:
      return fold_by<c10::BFloat16, float>(op, inputs, output, bytes);
    case c10::kByte:
      return fold_by<std::uint8_t>(op, inputs, output, bytes);
    case c10::kInt:
      return fold_by<std::int32_t, std::int32_t, std::uint32_t>(op, inputs, output, bytes);
    case c10::kLong:
      return fold_by<std::int64_t, std::int64_t, std::uint64_t>(op, inputs, output, bytes);
    default:
      return fold_by<float>(op, inputs, output, bytes);
  }
}

}  // namespace

bool can_reduce(c10::ScalarType type) {
  constexpr std::array kTypes{c10::kFloat, c10::kDouble, c10::kHalf, c10::kBFloat16,
                              c10::kByte,  c10::kInt,    c10::kLong};
  return std::ranges::count(kTypes, type) > 0;
}

void reduce(Arithmetic arithmetic, Inputs inputs, std::byte* output, std::size_t bytes) {
  reduce_on_this_cpu(arithmetic, inputs, output, bytes);
}

}  // namespace dtrain::detail
