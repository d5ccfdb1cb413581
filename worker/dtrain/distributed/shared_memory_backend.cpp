#include "dtrain/distributed/shared_memory_backend.h"

#include <algorithm>
#include <atomic>
#include <mutex>

#include <c10/core/thread_pool.h>

#include "dtrain/shared_memory/algorithms.h"

namespace dtrain::detail {
namespace {

using Tensors = std::vector<at::Tensor>;
using WorkPtr = c10::intrusive_ptr<c10d::Work>;

class PromisedWork final : public c10d::Work {
 public:
  explicit PromisedWork(Tensors results) : results_(std::move(results)) {}

  void complete() { future_->markCompleted(c10::IValue(results_)); }
  void fail(const std::exception_ptr& error) { future_->setError(error); }

  bool isCompleted() override { return future_->completed(); }
  bool isSuccess() const override { return !future_->hasError(); }
  Tensors result() override { return results_; }
  c10::intrusive_ptr<c10::ivalue::Future> getFuture() override { return future_; }

  bool wait(std::chrono::milliseconds /*timeout*/) override {
    future_->waitAndThrow();  // the group's own timeout bounds it
    return true;
  }

 private:
  Tensors results_;
  c10::intrusive_ptr<c10::ivalue::Future> future_ =
      c10::make_intrusive<c10::ivalue::Future>(c10::ListType::ofTensors());
};

bool is_plain(const at::Tensor& tensor) {
  return tensor.is_cpu() && tensor.layout() == at::kStrided && tensor.is_contiguous();
}

shared::Bytes memory_of(const at::Tensor& tensor) {
  return {static_cast<std::byte*>(tensor.data_ptr()), tensor.nbytes()};
}

std::vector<shared::Bytes> memory_of(const Tensors& tensors) {
  std::vector<shared::Bytes> all;
  all.reserve(tensors.size());
  for (const at::Tensor& tensor : tensors) all.push_back(memory_of(tensor));
  return all;
}

std::optional<Arithmetic> arithmetic_for(const at::Tensor& tensor, const c10d::ReduceOp& op) {
  using Op = c10d::ReduceOp;
  constexpr std::array kInOrder{Op::SUM, Op::PRODUCT, Op::MIN, Op::MAX};
  const auto* const found = std::ranges::find(kInOrder, op.op_);
  if (found == kInOrder.end() || !can_reduce(tensor.scalar_type())) return std::nullopt;
  return Arithmetic{tensor.scalar_type(), static_cast<Arithmetic::Op>(found - kInOrder.begin())};
}

class SharedMemoryBackend final : public c10d::Backend {
 public:
  SharedMemoryBackend(BackendRequest request, SharedMemoryLinks links)
      : c10d::Backend(request.rank, request.size()),
        request_(std::move(request)),
        links_(std::move(links)) {
    if (links_.spans_nodes) background_.emplace(1);
  }

  // NOLINTNEXTLINE(readability-const-return-type): c10d's signature
  const std::string getBackendName() const override {
    return links_.spans_nodes ? "shared memory and gloo" : "shared memory";
  }

  std::uint64_t getSequenceNumberForGroup() override { return collectives_; }

  WorkPtr allreduce(Tensors& tensors, const c10d::AllreduceOptions& options) override {
    const auto arithmetic = arithmetic_for(tensors.at(0), options.reduceOp);
    if (!arithmetic || tensors.size() > 1 || !is_plain(tensors[0]))
      return gloo().allreduce(tensors, options);
    if (links_.spans_nodes) return allreduce_across_nodes(tensors, options, *arithmetic);
    return run(tensors, [&](Segment& node) {
      shared::all_reduce(node, memory_of(tensors[0]), *arithmetic);
    });
  }

  WorkPtr broadcast(Tensors& tensors, const c10d::BroadcastOptions& options) override {
    if (!takes(tensors) || options.rootRank < 0 || options.rootRank >= size_)
      return gloo().broadcast(tensors, options);
    return run(tensors, [&](Segment& node) {
      shared::broadcast(node, memory_of(tensors[0]), static_cast<int>(options.rootRank));
    });
  }

  WorkPtr allgather(std::vector<Tensors>& outputs, Tensors& inputs,
                    const c10d::AllgatherOptions& options) override {
    if (!takes(inputs) || !is_one_for_each_rank(outputs, inputs[0]))
      return gloo().allgather(outputs, inputs, options);
    return gather_into(outputs[0], inputs[0]);
  }

  WorkPtr _allgather_base(at::Tensor& output, at::Tensor& input,
                          const c10d::AllgatherOptions& options) override {
    if (!takes({input}) || !is_all_ranks_together(output, input))
      return gloo()._allgather_base(output, input, options);
    return gather_into(output.view({size_, input.numel()}).unbind(), input.view({input.numel()}));
  }

  WorkPtr gather(std::vector<Tensors>& outputs, Tensors& inputs,
                 const c10d::GatherOptions& options) override {
    if (!takes(inputs)) return gloo().gather(outputs, inputs, options);
    if (options.rootRank != rank_) return gather_into({}, inputs[0]);
    TORCH_CHECK(is_one_for_each_rank(outputs, inputs[0]),
                "gather needs a contiguous output like its input for each rank");
    return gather_into(outputs[0], inputs[0]);
  }

  WorkPtr reduce_scatter(Tensors& outputs, std::vector<Tensors>& inputs,
                         const c10d::ReduceScatterOptions& options) override {
    const auto arithmetic = arithmetic_for(outputs.at(0), options.reduceOp);
    if (!arithmetic || !takes(outputs) || !is_one_for_each_rank(inputs, outputs[0]))
      return gloo().reduce_scatter(outputs, inputs, options);
    return reduce_into(outputs[0], inputs[0], *arithmetic);
  }

  WorkPtr _reduce_scatter_base(at::Tensor& output, at::Tensor& input,
                               const c10d::ReduceScatterOptions& options) override {
    const auto arithmetic = arithmetic_for(output, options.reduceOp);
    if (!arithmetic || !takes({output}) || !is_all_ranks_together(input, output))
      return gloo()._reduce_scatter_base(output, input, options);
    return reduce_into(output.view({output.numel()}), input.view({size_, output.numel()}).unbind(),
                       *arithmetic);
  }

  WorkPtr barrier(const c10d::BarrierOptions& options) override {
    if (!links_.spans_nodes) return run({}, shared::barrier);
    background_->waitWorkComplete();
    return gloo().barrier(options);
  }

  WorkPtr reduce(Tensors& tensors, const c10d::ReduceOptions& options) override {
    return gloo().reduce(tensors, options);
  }

  WorkPtr scatter(Tensors& outputs, std::vector<Tensors>& inputs,
                  const c10d::ScatterOptions& options) override {
    return gloo().scatter(outputs, inputs, options);
  }

  WorkPtr alltoall_base(at::Tensor& output, at::Tensor& input,
                        std::vector<std::int64_t>& output_sizes,
                        std::vector<std::int64_t>& input_sizes,
                        const c10d::AllToAllOptions& options) override {
    return gloo().alltoall_base(output, input, output_sizes, input_sizes, options);
  }

  WorkPtr send(Tensors& tensors, int target, int tag) override {
    return gloo().send(tensors, target, tag);
  }

  WorkPtr recv(Tensors& tensors, int source, int tag) override {
    return gloo().recv(tensors, source, tag);
  }

  WorkPtr recvAnysource(Tensors& tensors, int tag) override {
    return gloo().recvAnysource(tensors, tag);
  }

 private:
  // A group of one seldom needs Gloo, and is spared its threads until then.
  c10d::Backend& gloo() {
    const std::scoped_lock lock(mutex_);
    ++collectives_;
    if (!links_.gloo) links_.gloo = connect_gloo(request_);
    return *links_.gloo;
  }

  bool takes(const Tensors& tensors) const {
    return !links_.spans_nodes && tensors.size() == 1 && is_plain(tensors[0]);
  }

  bool is_one_for_each_rank(const std::vector<Tensors>& lists, const at::Tensor& one) const {
    return lists.size() == 1 && std::ssize(lists[0]) == size_ &&
           std::ranges::all_of(lists[0], [&](const at::Tensor& each) {
             return is_plain(each) && each.sizes() == one.sizes() && each.dtype() == one.dtype();
           });
  }

  bool is_all_ranks_together(const at::Tensor& all, const at::Tensor& one) const {
    return is_plain(all) && all.dtype() == one.dtype() && all.numel() == size_ * one.numel();
  }

  // On one node the work is the CPU's own, so a thread for it would overlap nothing.
  WorkPtr run(const Tensors& results, c10::function_ref<void(Segment&)> collective) {
    const std::scoped_lock lock(mutex_);
    ++collectives_;
    if (links_.node) collective(*links_.node);
    auto work = c10::make_intrusive<PromisedWork>(results);
    work->complete();
    return work;
  }

  WorkPtr gather_into(const Tensors& outputs, const at::Tensor& input) {
    if (size_ == 1) outputs.at(0).copy_(input);
    return run(outputs,
               [&](Segment& node) { shared::gather(node, memory_of(input), memory_of(outputs)); });
  }

  WorkPtr reduce_into(const at::Tensor& output, const Tensors& inputs, Arithmetic arithmetic) {
    if (size_ == 1) output.copy_(inputs[0]);
    return run({output}, [&](Segment& node) {
      shared::reduce_scatter(node, memory_of(inputs), memory_of(output), arithmetic);
    });
  }

  WorkPtr allreduce_across_nodes(Tensors tensors, const c10d::AllreduceOptions& options,
                                 Arithmetic arithmetic) {
    ++collectives_;
    auto work = c10::make_intrusive<PromisedWork>(tensors);
    background_->run([this, work, tensors = std::move(tensors), options, arithmetic]() mutable {
      Segment* const node = links_.node.get();
      try {
        if (node != nullptr) shared::all_reduce(*node, memory_of(tensors[0]), arithmetic);
        if (links_.leaders) links_.leaders->allreduce(tensors, options)->wait();
        if (node != nullptr) shared::broadcast(*node, memory_of(tensors[0]), 0);
        work->complete();
      } catch (const std::exception&) {
        if (node != nullptr) node->give_up();
        work->fail(std::current_exception());
      }
    });
    return work;
  }

  BackendRequest request_;
  SharedMemoryLinks links_;
  std::mutex mutex_;
  std::atomic<std::uint64_t> collectives_ = 0;
  std::optional<c10::ThreadPool> background_;  // last, so that it ends first
};

}  // namespace

BackendPtr make_shared_memory_backend(const BackendRequest& request, SharedMemoryLinks links) {
  return c10::make_intrusive<SharedMemoryBackend>(request, std::move(links));
}

}  // namespace dtrain::detail
