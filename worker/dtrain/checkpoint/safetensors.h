#pragma once

#include <map>
#include <memory>
#include <string>
#include <vector>

#include "dtrain/files.h"
#include "dtrain/formats/array.h"
#include "dtrain/tensors.h"

namespace dtrain {

using Metadata = std::map<std::string, std::string>;

/// Writes a safetensors file, which takes its name only once it is complete and on the disk.
void save_safetensors(const fs::path& file, const TensorMap& tensors,
                      const Metadata& metadata = {});

/// The tensors of a safetensors file, on the CPU. Throws InputError naming it.
TensorMap load_safetensors(const fs::path& file);

namespace detail {

/// Throws InputError, which calls the tensor `name`, for a type that safetensors lacks.
formats::Element element_of(const std::string& name, at::ScalarType type);
at::ScalarType scalar_type_of(formats::Element element);

/// The content of a safetensors file, a tensor at a time, so that it is never in memory as a whole.
void write_safetensors(const TensorMap& tensors, const Metadata& metadata, const ByteSink& write);

struct DecodedSafetensors {
  TensorMap tensors;  ///< Views of the content, which must outlive them.
  Metadata metadata;
};

DecodedSafetensors decode_safetensors(std::string_view content, const fs::path& name);

/// A read-only tensor over `array` within `content`, which keeps `owner` alive.
at::Tensor tensor_over(std::string_view content, const formats::Array& array,
                       std::shared_ptr<const void> owner = {});

/// Throws InputError.
std::shared_ptr<const MappedFile> map_input(const fs::path& file);

}  // namespace detail
}  // namespace dtrain
