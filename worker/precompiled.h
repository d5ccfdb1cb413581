#pragma once

// Parsing these takes far longer than compiling any of our files, so it is done once.
#include <ATen/ATen.h>
#include <torch/nn/module.h>
#include <torch/optim/optimizer.h>
#include <torch/types.h>
