#pragma once

#include <map>
#include <string>
#include <string_view>
#include <vector>

#include <ATen/ATen.h>

// Small ways of looking at a tensor's memory.
namespace dtrain {

using TensorMap = std::map<std::string, at::Tensor>;

/// The elements of a tensor without gaps, in the order in which they lie in memory. A view.
inline at::Tensor flat_view(const at::Tensor& dense) {
  TORCH_CHECK(dense.is_non_overlapping_and_dense(), "expected a tensor without gaps or overlaps");
  return dense.as_strided({dense.numel()}, {1});
}

/// The bytes of `tensor.contiguous()`: a view, if it is contiguous.
inline at::Tensor as_bytes(const at::Tensor& tensor) {
  return flat_view(tensor.detach().contiguous()).view(at::kByte);
}

/// A uint8 tensor over `bytes`, which must outlive it.
inline at::Tensor borrow_bytes(std::string_view bytes) {
  return at::from_blob(const_cast<char*>(bytes.data()), {std::ssize(bytes)}, at::kByte);
}

/// The memory of a contiguous CPU tensor.
inline std::string_view view_of(const at::Tensor& tensor) {
  return {static_cast<const char*>(tensor.const_data_ptr()), tensor.nbytes()};
}

/// `tensor`, or a copy of it, laid out in memory as `model` is and on its device.
inline at::Tensor laid_out_like(const at::Tensor& model, const at::Tensor& tensor) {
  const bool fits = tensor.strides() == model.strides() && tensor.device() == model.device();
  return fits ? tensor : at::empty_like(model).copy_(tensor);
}

/// `tensor` on `device`. A copy to a GPU goes through pinned memory, so the host does not wait.
inline at::Tensor send_to(c10::Device device, const at::Tensor& tensor) {
  if (device.is_cpu() || !tensor.is_cpu()) return tensor.to(device);
  const c10::DeviceGuard on_device(device);  // or a new thread would open a context on GPU 0
  return tensor.pin_memory().to(tensor.options().device(device), /*non_blocking=*/true);
}

namespace detail {

using TensorShapes = std::map<std::string, std::vector<std::int64_t>>;

inline TensorShapes shapes_of(const TensorMap& tensors) {
  TensorShapes shapes;
  for (const auto& [name, tensor] : tensors) shapes[name] = tensor.sizes().vec();
  return shapes;
}

/// A tensor, or the part of one that this rank holds.
struct TensorPart {
  at::Tensor values;
  /// For a part: a tensor with the shape and layout of the whole. `values` are then the elements of
  /// its `flat_view` from `first` on.
  at::Tensor whole;
  std::int64_t first = 0;

  const at::Tensor& layout() const { return whole.defined() ? whole : values; }
};

}  // namespace detail
}  // namespace dtrain
