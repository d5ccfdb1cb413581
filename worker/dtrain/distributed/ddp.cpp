#include "dtrain/distributed/ddp.h"

#include <limits>
#include <unordered_set>

#include <c10/util/StringUtil.h>
#include <torch/csrc/distributed/c10d/reducer.hpp>
#include <torch/nn/modules/embedding.h>

#include "dtrain/error.h"
#include "dtrain/runtime/liveness.h"
#include "dtrain/text.h"

namespace dtrain {
namespace {

constexpr std::size_t kBroadcastChunkBytes = 250 << 20;

struct NamedTensors {
  std::vector<std::string> names;
  std::vector<at::Tensor> tensors;
};

/// Tied weights appear under several names, and a BatchNorm without statistics has undefined ones.
NamedTensors distinct(const torch::OrderedDict<std::string, at::Tensor>& all) {
  NamedTensors result;
  std::unordered_set<const void*> seen;
  for (const auto& item : all) {
    if (item->defined() && seen.insert(item->unsafeGetTensorImpl()).second) {
      result.names.push_back(item.key());
      result.tensors.push_back(item.value());
    }
  }
  return result;
}

std::string describe_layout(const torch::nn::Module& module) {
  std::vector<std::string> lines;
  for (const auto& [names, tensors] :
       {distinct(module.named_parameters()), distinct(module.named_buffers())}) {
    for (std::size_t i = 0; i < names.size(); ++i) {
      lines.push_back(c10::str(names[i], " ", tensors[i].sizes(), " ", tensors[i].scalar_type(),
                               tensors[i].requires_grad() ? " trainable" : ""));
    }
  }
  return join(lines, "\n");
}

std::string broadcast_text(const Group& group, const std::string& text, int source) {
  const auto on_device = at::TensorOptions(group.device());
  const at::Tensor length = at::full({1}, std::ssize(text), on_device.dtype(at::kLong));
  group.broadcast(length, source);
  at::Tensor bytes = at::zeros({length.item<std::int64_t>()}, at::kByte);
  if (group.rank() == source) text.copy(static_cast<char*>(bytes.data_ptr()), text.size());
  bytes = bytes.to(group.device());
  group.broadcast(bytes, source);
  bytes = bytes.cpu();
  return {static_cast<const char*>(bytes.data_ptr()), bytes.nbytes()};
}

// Unlike c10d's own check, this covers buffers and types, names the tensor, and fails on every
// rank rather than leaving rank 0 to wait.
void check_same_layout(const torch::nn::Module& module, const Group& group) {
  const std::string own = describe_layout(module);
  const std::string reference = broadcast_text(group, own, 0);
  const at::Tensor odd = at::full({1}, own == reference ? group.size() : group.rank(),
                                  at::TensorOptions(group.device()).dtype(at::kInt));
  group.all_reduce(odd, Reduction::kMin);
  const int odd_rank = odd.item<int>();
  if (odd_rank == group.size()) return;

  const auto expected = split(reference, '\n');
  const auto found = split(broadcast_text(group, own, odd_rank), '\n');
  const auto [left, right] = std::ranges::mismatch(expected, found);
  throw InputError(strf("the model differs between ranks: rank 0 has {} where rank {} has {}",
                        left == expected.end() ? "nothing" : *left, odd_rank,
                        right == found.end() ? "nothing" : *right));
}

// variable_data() shares the memory but not the version counter, so autograd does not take the
// broadcast for a change to something that it has saved.
void broadcast_from_rank_0(const Group& group, std::vector<at::Tensor> tensors) {
  if (group.size() == 1 || tensors.empty()) return;
  for (at::Tensor& tensor : tensors) tensor = tensor.variable_data();
  c10d::broadcast_coalesced(group.process_group(), tensors, kBroadcastChunkBytes, 0);
}

std::unordered_set<const void*> sparse_weights(torch::nn::Module& module) {
  std::unordered_set<const void*> weights;
  const auto note = [&](const auto* table) {
    if (table != nullptr && table->options.sparse())
      weights.insert(table->weight.unsafeGetTensorImpl());
  };
  module.apply([&](torch::nn::Module& part) {
    note(part.as<torch::nn::Embedding>());
    note(part.as<torch::nn::EmbeddingBag>());
  });
  return weights;
}

std::unique_ptr<c10d::Reducer> make_reducer(torch::nn::Module& module, const Group& group,
                                            const DdpOptions& options) {
  const auto [all_names, all] = distinct(module.named_parameters());
  const auto sparse = sparse_weights(module);
  std::vector<at::Tensor> parameters;
  std::vector<bool> expect_sparse;
  std::unordered_map<std::size_t, std::string> names;
  for (std::size_t i = 0; i < all.size(); ++i) {
    if (!all[i].requires_grad()) continue;
    names[parameters.size()] = all_names[i];
    expect_sparse.push_back(sparse.contains(all[i].unsafeGetTensorImpl()));
    parameters.push_back(all[i]);
  }
  if (parameters.empty()) {
    throw InputError("DistributedDataParallel needs a module with a trainable parameter");
  }

  const auto cap = static_cast<std::int64_t>(options.bucket_cap_mb * (1 << 20));
  const auto first_cap = std::min<std::int64_t>(cap, c10d::kDefaultFirstBucketBytes);
  // The reducer re-forms its buckets once it has seen the order in which gradients arrive, so one
  // bucket will do until then. With unused parameters there is no such order.
  std::vector<std::size_t> limits{std::numeric_limits<std::int64_t>::max()};
  if (options.find_unused_parameters) {
    limits = {static_cast<std::size_t>(first_cap), static_cast<std::size_t>(cap)};
  }
  auto buckets =
      std::get<0>(c10d::compute_bucket_assignment_by_size(parameters, limits, expect_sparse));
  std::ranges::reverse(buckets);  // backward reaches the last layers first
  return std::make_unique<c10d::Reducer>(
      parameters, buckets, group.process_group(), expect_sparse, cap,
      options.find_unused_parameters,
      /*gradient_as_bucket_view=*/false, names, first_cap, /*skip_all_reduce_unused_params=*/false,
      /*use_python_reducer=*/false, /*bucket_bytes_cap_list=*/std::vector<std::int64_t>{});
}

}  // namespace

DdpBase::DdpBase(std::shared_ptr<torch::nn::Module> module, Group group, const DdpOptions& options)
    : module_(std::move(module)), group_(std::move(group)), options_(options) {
  check_same_layout(*module_, group_);
  broadcast_from_rank_0(group_, distinct(module_->named_parameters()).tensors);
  broadcast_buffers();
  reducer_ = make_reducer(*module_, group_, options_);
}

DdpBase::~DdpBase() = default;

void DdpBase::eval() {
  module_->eval();
  broadcast_buffers();
}

void DdpBase::before_forward() {
  if (!at::GradMode::is_enabled()) return report_alive();
  report_phase(Phase::kForward);
  reducer_->prepare_for_forward();
  reducer_->rebuild_buckets();
  if (options_.broadcast_buffers == BufferSync::kForwardPass) broadcast_buffers();
}

void DdpBase::after_forward(const std::vector<at::Tensor>& outputs) {
  if (!at::GradMode::is_enabled()) return;
  report_phase(Phase::kBackward);
  reducer_->prepare_for_backward(options_.find_unused_parameters ? outputs
                                                                 : std::vector<at::Tensor>{});
}

void DdpBase::broadcast_buffers() {
  if (options_.broadcast_buffers == BufferSync::kDisabled) return;
  broadcast_from_rank_0(group_, distinct(module_->named_buffers()).tensors);
}

}  // namespace dtrain
