#include "dtrain/data/fingerprint.h"

#include <ATen/ATen.h>

#include "dtrain/tensors.h"
#include "runtime/checkpoint/checksum.h"

namespace dtrain::detail {

std::uint32_t fingerprint(const at::Tensor& labels, std::int64_t samples_read,
                          const std::function<std::string(std::int64_t)>& bytes_of) {
  const at::ScalarType type = labels.is_floating_point() ? at::kDouble : at::kLong;
  std::uint32_t sum = runtime::crc32_of(view_of(labels.to(type).contiguous()));
  const std::int64_t count = std::min(samples_read, labels.size(0));
  for (std::int64_t i = 0; i < count; ++i)
    sum = runtime::crc32_of(bytes_of(i * labels.size(0) / count), sum);
  return sum;
}

std::uint32_t fingerprint_of_bytes(std::string_view bytes) {
  constexpr std::size_t kPieces = 1024;
  constexpr std::size_t kBytesOfEach = 4096;
  std::uint32_t sum = runtime::crc32_of(std::to_string(bytes.size()));
  for (std::size_t at = 0; at < bytes.size(); at += std::max(bytes.size() / kPieces, kBytesOfEach))
    sum = runtime::crc32_of(bytes.substr(at, kBytesOfEach), sum);
  return sum;
}

Dataset identified_dataset(const at::Tensor& inputs, const at::Tensor& labels) {
  constexpr std::int64_t kMostBytes = 16 << 20;
  constexpr std::int64_t kMostSamples = 4096;
  // Programs that write such files often store classes as floats.
  const bool are_classes =
      labels.dim() == 1 && labels.equal(labels.to(at::kLong).to(labels.dtype()));
  const TensorDataset data(inputs, are_classes ? labels.to(at::kLong) : labels);
  const auto sample_bytes = static_cast<std::int64_t>(inputs[0].nbytes());
  const std::int64_t samples = std::clamp<std::int64_t>(kMostBytes / sample_bytes, 1, kMostSamples);
  return data.identified_as({fingerprint(labels, samples, [&](std::int64_t index) {
    return std::string(view_of(inputs[index].contiguous()));
  })});
}

}  // namespace dtrain::detail
