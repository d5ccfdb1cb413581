#pragma once

#include <chrono>
#include <string>

#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

#include "dtrain/config/config.h"

namespace dtrain {

struct GroupOptions {
  Backend backend = Backend::kAuto;
  /// How long joining, and each collective, waits for the other ranks.
  std::chrono::milliseconds timeout = std::chrono::minutes(30);
};

enum class Reduction { kSum, kProduct, kMin, kMax };

/// The ranks of a job. Copies share one process group, which closes with the last of them.
/// Collectives block, and every rank must call the same ones in the same order.
class Group {
 public:
  /// Joins the job that torchrun's variables describe. Without them this is a group of one.
  static Group from_environment(const GroupOptions& options = {});

  int rank() const { return process_group_->getRank(); }
  int size() const { return process_group_->getSize(); }
  int local_rank() const { return local_rank_; }

  /// Where this rank's model and batches belong.
  c10::Device device() const { return device_; }
  const std::string& backend_name() const { return backend_name_; }

  void barrier() const;

  /// Replaces `tensor` on every rank with the reduction over all ranks.
  void all_reduce(const at::Tensor& tensor, Reduction reduction = Reduction::kSum) const;

  /// Replaces `tensor` on every rank with that of rank `source`.
  void broadcast(const at::Tensor& tensor, int source = 0) const;

  /// For whatever else c10d offers.
  const c10::intrusive_ptr<c10d::ProcessGroup>& process_group() const { return process_group_; }

 private:
  Group() = default;

  c10::intrusive_ptr<c10d::ProcessGroup> process_group_;
  c10::Device device_ = c10::kCPU;
  std::string backend_name_;
  int local_rank_ = 0;
};

}  // namespace dtrain
