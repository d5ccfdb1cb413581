#pragma once

#include <chrono>
#include <vector>

#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

#include "dtrain/config/choices.h"
#include "runtime/rank/environment.h"

// The one place that chooses a device and a collective back end. Not part of the public API.
namespace dtrain::detail {

struct BackendRequest {
  RankEnvironment self;
  c10::intrusive_ptr<c10d::Store> store;
  int rank = 0;
  std::vector<int> job_ranks;  ///< Of the members, for messages.
  c10::Device device = c10::kCPU;
  std::chrono::milliseconds timeout{};

  int size() const { return static_cast<int>(job_ranks.size()); }
};

using BackendPtr = c10::intrusive_ptr<c10d::Backend>;

struct BackendChoice {
  c10::Device device;
  c10d::ProcessGroup::BackendType type;
  BackendPtr (*connect)(const BackendRequest&);
};

/// Throws InputError if this build or this machine cannot offer what is `wanted`.
void check_available(Backend wanted, const RankEnvironment& self);

/// All ranks of the job call this, and come to the same kind of choice.
BackendChoice choose_backend(Backend wanted, const BackendRequest& request);

BackendChoice backend_for(c10::Device device);

BackendPtr connect_gloo(const BackendRequest& request);
BackendPtr connect_shared_memory(const BackendRequest& request);

// From nccl_backend.cpp, or from no_nccl.cpp in a build without CUDA.
bool is_built_with_nccl();
int count_gpus();
BackendPtr connect_nccl(const BackendRequest& request);

}  // namespace dtrain::detail
