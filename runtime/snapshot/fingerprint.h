#pragma once

#include <cstdint>
#include <string_view>

namespace dtrain::runtime {

/// Tells bytes apart at the speed of memory: each word of 32 bits times an odd constant of its
/// position, summed in 64 bits. python/dtrain/capture/fingerprint.py gives the same on any device.
///
/// Those of the parts add up to that of the whole, if each `offset` is a multiple of 4,096.
std::uint64_t fingerprint_of(std::string_view bytes, std::size_t offset = 0);

/// Spreads each bit over the whole number, so that differences do not cancel in a sum.
constexpr std::uint64_t scramble(std::uint64_t number) {
  number = (number + 1) * 0x9e37'79b9'7f4a'7c15;
  number = (number ^ (number >> 32)) * 0xd6e8'feb8'6659'fd93;
  return number ^ (number >> 32);
}

}  // namespace dtrain::runtime
