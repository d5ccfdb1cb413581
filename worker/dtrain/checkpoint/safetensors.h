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

/// The content of a safetensors file, in pieces that are the tensors' own memory where they can be.
class SafetensorsImage {
 public:
  SafetensorsImage(const TensorMap& tensors, const Metadata& metadata);

  std::vector<std::string_view> pieces() const;
  std::string joined() const;

 private:
  std::string header_;
  std::vector<at::Tensor> data_;
};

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
