#pragma once

#include <torch/nn/module.h>

#include "dtrain/files.h"
#include "dtrain/tensors.h"

namespace dtrain {

/// A module's parameters and buffers, under the names that Python's state_dict() would give them.
TensorMap state_dict(const torch::nn::Module& module);

/// Copies `tensors` into the module. If any is missing, left over or of another shape, it changes
/// nothing and throws an InputError that lists them and calls their origin `source`.
void load_state_dict(torch::nn::Module& module, const TensorMap& tensors,
                     const std::string& source = "the state");

/// The same from a safetensors file, or from the "model" in a checkpoint's folder.
void load_weights(torch::nn::Module& module, const fs::path& file);

namespace detail {

/// A safetensors file, a folder with model.safetensors, or what a checkpoint has under `tracked`.
TensorMap read_weights(const fs::path& file, const std::string& tracked);

/// Throws the InputError of `load_state_dict`, unless tensors of those shapes fit a module's own.
void check_fit(const TensorMap& own, const TensorShapes& given, const std::string& source);

}  // namespace detail

}  // namespace dtrain
