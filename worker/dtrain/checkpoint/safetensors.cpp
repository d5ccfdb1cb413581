#include "dtrain/checkpoint/safetensors.h"

#include <algorithm>
#include <array>

#include "dtrain/error.h"
#include "dtrain/formats/safetensors_header.h"
#include "dtrain/text.h"

namespace dtrain {
namespace {

// In the order of formats::Element.
constexpr std::array kElementTypes{at::kDouble, at::kFloat, at::kHalf, at::kBFloat16, at::kLong,
                                   at::kInt,    at::kShort, at::kChar, at::kByte,     at::kBool};

}  // namespace

namespace detail {

formats::Element element_of(const std::string& name, at::ScalarType type) {
  const auto* const found = std::ranges::find(kElementTypes, type);
  if (found != kElementTypes.end())
    return static_cast<formats::Element>(found - kElementTypes.begin());
  throw InputError(
      strf("cannot save {}: safetensors has no type {}", in_quotes(name), c10::toString(type)));
}

at::ScalarType scalar_type_of(formats::Element element) {
  return kElementTypes.at(static_cast<std::size_t>(element));
}

void write_safetensors(const TensorMap& tensors, const Metadata& metadata, const ByteSink& write) {
  formats::SafetensorsHeader header{.metadata = metadata};
  for (const auto& [name, tensor] : tensors) {
    header.arrays[name] = {element_of(name, tensor.scalar_type()), tensor.sizes().vec(), 0,
                           tensor.nbytes()};
  }
  write(formats::lay_out_safetensors(header));
  std::multimap<std::uint64_t, at::Tensor> by_offset;
  for (const auto& [name, tensor] : tensors) by_offset.emplace(header.arrays[name].offset, tensor);
  for (const auto& entry : by_offset) write(view_of(entry.second.detach().cpu().contiguous()));
}

DecodedSafetensors decode_safetensors(std::string_view content, const fs::path& name) {
  formats::SafetensorsHeader header = formats::parse_safetensors(content, name);
  DecodedSafetensors decoded{.metadata = std::move(header.metadata)};
  for (const auto& [key, array] : header.arrays) decoded.tensors[key] = tensor_over(content, array);
  return decoded;
}

at::Tensor tensor_over(std::string_view content, const formats::Array& array,
                       std::shared_ptr<const void> owner) {
  const at::ScalarType type = scalar_type_of(array.element);
  const char* const first = content.data() + array.offset;
  if (reinterpret_cast<std::uintptr_t>(first) % formats::size_of(array.element) != 0) {
    const auto aligned = std::make_shared<std::vector<char>>(first, first + array.bytes);
    formats::Array moved = array;
    moved.offset = 0;
    return tensor_over({aligned->data(), aligned->size()}, moved, aligned);
  }
  std::vector<std::int64_t> strides(array.shape.size());
  std::int64_t stride = 1;
  for (std::size_t i = 0; i < strides.size(); ++i) {
    const std::size_t dim = array.is_column_major ? i : strides.size() - 1 - i;
    strides[dim] = std::exchange(stride, stride * std::max<std::int64_t>(array.shape[dim], 1));
  }
  return at::from_blob(
      const_cast<char*>(first), array.shape, strides, [owner = std::move(owner)](void*) {}, type);
}

std::shared_ptr<const MappedFile> map_input(const fs::path& file) {
  try {
    return std::make_shared<const MappedFile>(file);
  } catch (const std::system_error& error) {
    throw InputError(error.what());
  }
}

}  // namespace detail

void save_safetensors(const fs::path& file, const TensorMap& tensors, const Metadata& metadata) {
  replace_file(file, Durability::kPowerLoss,
               [&](const ByteSink& write) { detail::write_safetensors(tensors, metadata, write); });
}

TensorMap load_safetensors(const fs::path& file) {
  const auto mapped = detail::map_input(file);
  TensorMap tensors = detail::decode_safetensors(mapped->bytes(), file).tensors;
  for (auto& entry : tensors) entry.second = entry.second.clone();
  return tensors;
}

}  // namespace dtrain
