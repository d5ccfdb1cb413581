#pragma once

#include <chrono>

#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

#include "dtrain/config/config.h"

// The one place that chooses a device and a collective back end. Not part of the public API.
namespace dtrain::detail {

struct BackendRequest {
  c10::intrusive_ptr<c10d::Store> store;
  int rank;
  int size;
  std::chrono::milliseconds timeout;
};

struct BackendChoice {
  const char* name;
  c10::Device device;
  c10d::ProcessGroup::BackendType type;
  c10::intrusive_ptr<c10d::Backend> (*connect)(const BackendRequest&);
};

/// Throws InputError if this build or this machine cannot offer what is `wanted`.
BackendChoice choose_backend(Backend wanted);

c10::intrusive_ptr<c10d::Backend> connect_gloo(const BackendRequest& request);

}  // namespace dtrain::detail
