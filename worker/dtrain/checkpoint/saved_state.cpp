#include "dtrain/checkpoint/saved_state.h"

#include <algorithm>
#include <numeric>

#include <ATen/ATen.h>

#include "dtrain/checkpoint/safetensors.h"
#include "dtrain/error.h"
#include "dtrain/optim/state.h"
#include "dtrain/text.h"
#include "runtime/checkpoint/folder.h"
#include "runtime/checkpoint/reader.h"

namespace dtrain::detail {
namespace {

std::span<char> memory_of(const at::Tensor& dense) {
  return {static_cast<char*>(dense.data_ptr()), dense.nbytes()};
}

}  // namespace

TensorShapes SavedState::shapes_in(const std::string& folder) const {
  const std::string prefix = folder + "/";
  TensorShapes shapes;
  runtime::reading(name_, [&] {
    for (const auto& [key, type] : reader_.list(prefix))
      shapes[key.substr(prefix.size())] = type.shape;
  });
  return shapes;
}

runtime::TensorType SavedState::type_of(const std::string& key) const {
  runtime::TensorType type;
  runtime::reading(name_, [&] { type = reader_.type_of(key); });
  return type;
}

at::Tensor SavedState::get(const std::string& key) {
  // A large tensor is mapped, so that lending it to its owner takes no memory of our own.
  constexpr std::uint64_t kFewestMappedBytes = 1 << 20;
  const runtime::TensorType type = type_of(key);
  const runtime::Region all = runtime::Region::all_of(type);
  const at::ScalarType scalar = scalar_type_of(type.element);
  std::shared_ptr<char> mapped;
  if (runtime::count_bytes(type, all) >= kFewestMappedBytes)
    runtime::reading(name_, [&] { mapped = reader_.map(key); });
  const at::Tensor flat = mapped ? at::from_blob(
                                       mapped.get(), all.shape, [mapped](void*) {}, scalar)
                                 : at::empty(all.shape, scalar);
  if (!mapped) runtime::reading(name_, [&] { reader_.read(key, all, memory_of(flat)); });
  if (type.order.empty()) return flat.view(type.shape);

  runtime::Shape strides(type.shape.size());
  std::int64_t stride = 1;
  for (auto dim = type.order.rbegin(); dim != type.order.rend(); ++dim)
    strides[*dim] = std::exchange(stride, stride * type.shape[*dim]);
  return flat.as_strided(type.shape, strides);
}

void SavedState::read(const std::string& key, const TensorPart& into) {
  const at::Tensor& values = into.values;
  if (!into.layout().is_non_overlapping_and_dense() ||
      type_of(key) != stored_type_of(key, into.layout())) {
    const at::Tensor whole = get(key);
    if (whole.sizes() != into.layout().sizes()) {
      throw InputError(c10::str(printable(key), " is ", whole.sizes(), " in the checkpoint and ",
                                into.layout().sizes(), " here"));
    }
    return copy_part(whole, into);
  }
  const at::Tensor flat =
      values.is_cpu() ? flat_view(values) : at::empty({values.numel()}, values.scalar_type());
  runtime::reading(name_, [&] {
    reader_.read(key, runtime::Region::range(into.first, flat.numel()), memory_of(flat));
  });
  if (!values.is_cpu()) flat_view(values).copy_(flat);
}

TensorMap SavedState::get_all(const std::string& folder) {
  TensorMap tensors;
  for (const auto& entry : shapes_in(folder))
    tensors[entry.first] = get(strf("{}/{}", folder, entry.first)).contiguous();
  return tensors;
}

TensorMap load_from_checkpoint(const fs::path& checkpoint, const std::string& tracked) {
  const std::string name = runtime::name_of_checkpoint(checkpoint);
  try {
    runtime::CheckpointReader reader(runtime::open_checkpoint(checkpoint),
                                     std::make_unique<runtime::LocalFiles>(checkpoint));
    SavedState state(reader, name);
    TensorMap tensors = state.get_all(tracked);
    if (tensors.empty()) throw InputError(strf("{} has no {}", name, in_quotes(tracked)));
    for (auto& entry : tensors) entry.second = entry.second.clone();
    return tensors;
  } catch (const runtime::DamagedCheckpoint& damage) {
    throw InputError(strf("{} is damaged: {}", name, damage.what()));
  } catch (const std::system_error& error) {
    throw InputError(error.what());
  }
}

runtime::TensorType stored_type_of(const std::string& name, const at::Tensor& dense) {
  runtime::TensorType type{element_of(name, dense.scalar_type()), dense.sizes().vec()};
  if (dense.is_contiguous()) return type;
  type.order.resize(type.shape.size());
  std::iota(type.order.begin(), type.order.end(), 0);
  std::ranges::stable_sort(type.order, std::greater(),
                           [&](std::int64_t dim) { return dense.stride(dim); });
  return type;
}

}  // namespace dtrain::detail
