#pragma once

#include <map>
#include <string>

#include <torch/nn/module.h>

#include "dtrain/files.h"

namespace dtrain {

using TensorMap = std::map<std::string, at::Tensor>;

/// A module's parameters and buffers, under the names that Python's state_dict() would give them.
TensorMap state_dict(const torch::nn::Module& module);

/// Writes a safetensors file, which takes its name only once it is complete and on the disk.
void save_safetensors(const fs::path& file, const TensorMap& tensors,
                      const std::map<std::string, std::string>& metadata = {});

}  // namespace dtrain
