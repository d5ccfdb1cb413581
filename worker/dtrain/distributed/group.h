#pragma once

#include <chrono>
#include <concepts>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include <ATen/ATen.h>

#include "dtrain/config/choices.h"

namespace c10d {
class ProcessGroup;
}

namespace dtrain {

struct GroupOptions {
  Backend backend = Backend::kAuto;
  /// How long joining, and each collective, waits for the other ranks.
  std::chrono::milliseconds timeout = std::chrono::minutes(30);
};

/// The bitwise ones are for integers, and not for NCCL.
enum class Reduction { kSum, kProduct, kMin, kMax, kAnd, kOr };

template <class Value>
concept Number = std::integral<Value> || std::floating_point<Value>;

/// Ranks that work together. Copies share one process group, which closes with the last of them.
/// Collectives block, and every member must call the same ones in the same order. They take
/// tensors on any device. Numbers travel as 64-bit integers or doubles, so they arrive unchanged.
class Group {
 public:
  /// Joins the job that torchrun's variables describe. Without them this is a group of one.
  static Group from_environment(const GroupOptions& options = {});

  /// A group of one, whatever the environment says: for a trainer in a thread of its own.
  static Group alone(c10::Device device = c10::kCPU);

  int rank() const;
  int size() const;

  /// This process's place in the whole job, which is the same in every subgroup.
  int job_rank() const;
  int local_rank() const;
  int local_size() const;
  int node_rank() const;
  int node_count() const;

  /// For which a collective may wait.
  std::chrono::milliseconds timeout() const;

  /// Where this rank's model and batches belong.
  c10::Device device() const;

  /// "nccl", "gloo", "shared memory" or "shared memory and gloo".
  std::string backend_name() const;

  /// The group of `ranks`, in that order. Only they call this.
  Group subgroup(const std::vector<int>& ranks,
                 std::optional<std::chrono::milliseconds> timeout = std::nullopt) const;

  /// The group of the members that give the same `colour`, such as `node_rank()`. A collective.
  Group split(std::int64_t colour) const;

  /// Lets the collectives that are under way finish, and closes NCCL's communicator. No collective
  /// may follow. The last copy of a group does this itself, but `world()` is never destroyed.
  void shut_down() const;

  void barrier() const;

  /// Replaces `tensor` on every rank with the reduction over all ranks.
  void all_reduce(const at::Tensor& tensor, Reduction reduction = Reduction::kSum) const;

  template <Number Value>
  [[nodiscard]] Value all_reduce(Value value, Reduction reduction = Reduction::kSum) const {
    const at::Tensor tensor = wrap(value);
    all_reduce(tensor, reduction);
    return unwrap<Value>(tensor);
  }

  /// Replaces `tensor` on every rank with that of rank `source`.
  void broadcast(const at::Tensor& tensor, int source = 0) const;
  [[nodiscard]] std::string broadcast(const std::string& text, int source = 0) const;

  template <Number Value>
  [[nodiscard]] Value broadcast(Value value, int source = 0) const {
    const at::Tensor tensor = wrap(value);
    broadcast(tensor, source);
    return unwrap<Value>(tensor);
  }

  /// Every rank's tensor, in rank order. They may differ in their first dimension, and be empty.
  std::vector<at::Tensor> all_gather(const at::Tensor& tensor) const;
  std::vector<std::string> all_gather(const std::string& text) const;

  template <Number Value>
  std::vector<Value> all_gather(Value value) const {
    std::vector<Value> values;
    for (const at::Tensor& one : all_gather(wrap(value))) values.push_back(unwrap<Value>(one));
    return values;
  }

  /// As all_gather, but only rank `target` gets anything.
  std::vector<at::Tensor> gather(const at::Tensor& tensor, int target = 0) const;

  /// Runs `body` on one rank, without waiting for it. Returns its result there and nothing
  /// elsewhere; for a body without a result, whether it ran.
  template <std::invocable Body>
  auto one_rank_only(Body&& body, int chosen = 0) const {
    if constexpr (std::is_void_v<std::invoke_result_t<Body>>) {
      if (rank() == chosen) body();
      return rank() == chosen;
    } else {
      return rank() == chosen ? std::optional(body()) : std::nullopt;
    }
  }

  enum class First { kOfGroup, kOfEachNode };

  /// Runs `body` on the first rank, and when that is done on the others: for a download that they
  /// will then find. A collective. If it throws on the first, the others throw too.
  void one_rank_first(const std::function<void()>& body, First first = First::kOfGroup) const;

  /// For whatever else c10d offers. Include <torch/csrc/distributed/c10d/ProcessGroup.hpp>.
  const c10::intrusive_ptr<c10d::ProcessGroup>& process_group() const;

 private:
  struct State;

  explicit Group(std::shared_ptr<State> state) : state_(std::move(state)) {}

  template <Number Value>
  using Wide = std::conditional_t<std::integral<Value>, std::int64_t, double>;

  template <Number Value>
  static at::Tensor wrap(Value value) {
    return at::scalar_tensor(static_cast<Wide<Value>>(value),
                             std::integral<Value> ? at::kLong : at::kDouble);
  }

  template <Number Value>
  static Value unwrap(const at::Tensor& tensor) {
    return static_cast<Value>(tensor.item<Wide<Value>>());
  }

  std::vector<at::Tensor> collect(const at::Tensor& tensor, std::optional<int> target) const;

  std::shared_ptr<State> state_;
};

/// The whole job, joined on first use or by `Parallel`. It is the default of the `auto_` functions.
const Group& world();

namespace detail {
/// Makes `group` what `world()` returns from now on.
const Group& set_world(Group group);
}  // namespace detail

}  // namespace dtrain
