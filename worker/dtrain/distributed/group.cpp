#include "dtrain/distributed/group.h"

#include <atomic>

#include <torch/csrc/distributed/c10d/HashStore.hpp>
#include <torch/csrc/distributed/c10d/PrefixStore.hpp>
#include <torch/csrc/distributed/c10d/TCPStore.hpp>

#include "dtrain/distributed/backend.h"
#include "dtrain/text.h"
#include "rendezvous/rank_environment.h"

namespace dtrain {
namespace {

c10::intrusive_ptr<c10d::Store> connect_store(const RankEnvironment& self,
                                              std::chrono::milliseconds timeout) {
  if (self.world_size == 1) return c10::make_intrusive<c10d::HashStore>();
  auto store = c10::make_intrusive<c10d::TCPStore>(
      self.master_addr,
      c10d::TCPStoreOptions{.port = self.master_port,
                            .isServer = self.rank == 0 && !self.launcher_hosts_store,
                            .waitWorkers = false,
                            .timeout = timeout,
                            .multiTenant = true});
  // torchrun keeps its store across restarts, and a program may join more than once. Either way
  // an earlier group's addresses must not be found.
  static std::atomic<int> joins = 0;
  return c10::make_intrusive<c10d::PrefixStore>(strf("dtrain/{}/{}", self.attempt, joins++), store);
}

c10d::ReduceOp::RedOpType to_c10d(Reduction reduction) {
  switch (reduction) {
    case Reduction::kProduct:
      return c10d::ReduceOp::PRODUCT;
    case Reduction::kMin:
      return c10d::ReduceOp::MIN;
    case Reduction::kMax:
      return c10d::ReduceOp::MAX;
    case Reduction::kSum:
      break;
  }
  return c10d::ReduceOp::SUM;
}

// Back ends read a tensor's memory as one block, so a strided view goes through a copy.
template <class Collective>
void run_in_place(const at::Tensor& tensor, const Collective& collective) {
  const at::Tensor target = tensor.detach();
  std::vector<at::Tensor> dense{target.contiguous()};
  collective(dense)->wait();
  if (!target.is_contiguous()) target.copy_(dense[0]);
}

}  // namespace

Group Group::from_environment(const GroupOptions& options) {
  const RankEnvironment self = RankEnvironment::from(current_environment());
  const detail::BackendChoice choice = detail::choose_backend(options.backend);
  const auto store = connect_store(self, options.timeout);

  Group group;
  group.process_group_ = c10::make_intrusive<c10d::ProcessGroup>(store, self.rank, self.world_size);
  group.process_group_->setDefaultBackend(choice.type);
  group.process_group_->setBackend(
      choice.device.type(), choice.type,
      choice.connect({store, self.rank, self.world_size, options.timeout}));
  group.device_ = choice.device;
  group.backend_name_ = choice.name;
  group.local_rank_ = self.local_rank;
  return group;
}

void Group::barrier() const { process_group_->barrier()->wait(); }

void Group::all_reduce(const at::Tensor& tensor, Reduction reduction) const {
  c10d::AllreduceOptions options;
  options.reduceOp = to_c10d(reduction);
  run_in_place(tensor, [&](auto& tensors) { return process_group_->allreduce(tensors, options); });
}

void Group::broadcast(const at::Tensor& tensor, int source) const {
  c10d::BroadcastOptions options;
  options.rootRank = source;
  run_in_place(tensor, [&](auto& tensors) { return process_group_->broadcast(tensors, options); });
}

}  // namespace dtrain
