#pragma once

#include <functional>

#include "dtrain/data/dataset.h"

namespace dtrain::detail {

/// A checksum of all labels and of `samples_read` evenly spaced samples, which `bytes_of` gives.
/// Reading every sample would delay the start of a run on a large data set.
std::uint32_t fingerprint(const at::Tensor& labels, std::int64_t samples_read,
                          const std::function<std::string(std::int64_t)>& bytes_of);

/// The same for a file: of its length, and of evenly spaced pieces.
std::uint32_t fingerprint_of_bytes(std::string_view bytes);

/// A TensorDataset that has its fingerprint.
Dataset identified_dataset(const at::Tensor& inputs, const at::Tensor& labels);

}  // namespace dtrain::detail
