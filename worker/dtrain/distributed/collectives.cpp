// The collectives of Group.
#include <algorithm>

#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

#include "dtrain/distributed/group.h"
#include "dtrain/error.h"
#include "dtrain/tensors.h"
#include "dtrain/text.h"

namespace dtrain {
namespace {

c10d::ReduceOp::RedOpType to_c10d(Reduction reduction) {
  using Op = c10d::ReduceOp;
  constexpr std::array kInOrder{Op::SUM, Op::PRODUCT, Op::MIN, Op::MAX, Op::BAND, Op::BOR};
  return kInOrder.at(static_cast<std::size_t>(reduction));
}

void check_is_member(const Group& group, int rank) {
  if (rank < 0 || rank >= group.size())
    throw InputError(strf("a group of {} has no rank {}", count_of(group.size(), "rank"), rank));
}

// Back ends read a tensor's memory as one block on their own device, so others go through a copy.
template <class Collective>
void run_in_place(const at::Tensor& tensor, c10::Device device, const Collective& collective) {
  const at::Tensor target = tensor.detach();
  std::vector<at::Tensor> dense{target.to(device).contiguous()};
  collective(dense)->wait();
  if (!dense[0].is_same(target)) target.copy_(dense[0]);
}

}  // namespace

void Group::barrier() const {
  c10d::BarrierOptions options;
  options.device = device();
  if (!device().is_cpu()) options.device_ids = {device().index()};
  process_group()->barrier(options)->wait();
}

void Group::all_reduce(const at::Tensor& tensor, Reduction reduction) const {
  c10d::AllreduceOptions options;
  options.reduceOp = to_c10d(reduction);
  run_in_place(tensor, device(),
               [&](auto& tensors) { return process_group()->allreduce(tensors, options); });
}

void Group::broadcast(const at::Tensor& tensor, int source) const {
  check_is_member(*this, source);
  c10d::BroadcastOptions options;
  options.rootRank = source;
  run_in_place(tensor, device(),
               [&](auto& tensors) { return process_group()->broadcast(tensors, options); });
}

std::string Group::broadcast(const std::string& text, int source) const {
  const std::size_t length = broadcast(text.size(), source);
  std::string result = rank() == source ? text : std::string(length, '\0');
  if (length > 0) broadcast(borrow_bytes(result), source);
  return result;
}

std::vector<at::Tensor> Group::collect(const at::Tensor& tensor, std::optional<int> target) const {
  const at::Tensor rows = at::atleast_1d(tensor.detach());
  const std::int64_t row_bytes =
      c10::multiply_integers(rows.sizes().slice(1)) * rows.element_size();
  const at::Tensor table = at::zeros({size(), 2}, at::kLong);
  table[rank()].copy_(at::tensor({rows.size(0), row_bytes}, at::kLong));
  all_reduce(table);
  if (!table.select(1, 1).eq(row_bytes).all().item<bool>()) {
    throw InputError(c10::str("cannot gather a tensor of the shape ", tensor.sizes(),
                              ": another rank's differs in type, or beyond the first dimension"));
  }

  const at::Tensor lengths = table.select(1, 0);
  const auto bytes = at::TensorOptions(device()).dtype(at::kByte);
  const std::int64_t longest = std::max<std::int64_t>(lengths.max().item<std::int64_t>(), 1) *
                               std::max<std::int64_t>(row_bytes, 1);
  std::vector<at::Tensor> own{at::empty({longest}, bytes)};
  own[0].narrow(0, 0, rows.size(0) * row_bytes).copy_(as_bytes(rows));
  std::vector<std::vector<at::Tensor>> all;
  if (target.value_or(rank()) == rank())
    all.push_back(at::empty({size(), longest}, bytes).unbind());
  c10d::GatherOptions options;
  options.rootRank = target.value_or(0);
  (target ? process_group()->gather(all, own, options) : process_group()->allgather(all, own))
      ->wait();

  std::vector<at::Tensor> gathered;
  for (int member = 0; !all.empty() && member < size(); ++member) {
    std::vector<std::int64_t> shape = tensor.sizes().vec();
    if (!shape.empty()) shape[0] = lengths[member].item<std::int64_t>();
    const at::Tensor received = as_bytes(gathered.emplace_back(at::empty(shape, tensor.options())));
    received.copy_(all[0][member].narrow(0, 0, received.numel()));
  }
  return gathered;
}

std::vector<at::Tensor> Group::all_gather(const at::Tensor& tensor) const {
  return collect(tensor, std::nullopt);
}

std::vector<at::Tensor> Group::gather(const at::Tensor& tensor, int target) const {
  check_is_member(*this, target);
  return collect(tensor, target);
}

std::vector<std::string> Group::all_gather(const std::string& text) const {
  std::vector<std::string> texts;
  for (const at::Tensor& bytes : all_gather(borrow_bytes(text))) texts.emplace_back(view_of(bytes));
  return texts;
}

void Group::one_rank_first(const std::function<void()>& body, First first) const {
  const std::vector<int> nodes = all_gather(first == First::kOfGroup ? 0 : node_rank());
  const bool goes_first = std::ranges::find(nodes, nodes[rank()]) - nodes.begin() == rank();
  std::exception_ptr failure;
  try {
    if (goes_first) body();
  } catch (...) {
    failure = std::current_exception();
  }
  const int failed = all_reduce(failure ? job_rank() : -1, Reduction::kMax);
  if (failure) std::rethrow_exception(failure);
  if (failed >= 0) throw PeerError(strf("rank {} failed in one_rank_first", failed));
  if (!goes_first) body();
}

}  // namespace dtrain
