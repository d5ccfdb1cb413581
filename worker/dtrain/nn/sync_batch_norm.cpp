#include "dtrain/nn/sync_batch_norm.h"

#include <mutex>
#include <unordered_map>

#include <ATen/ops/batch_norm_native.h>
#include <torch/library.h>
#include <torch/nn/modules/batchnorm.h>

#include "dtrain/error.h"

namespace dtrain {
namespace {

// A C++ model holds its layers by their exact type, and their `forward` is not virtual, so they
// cannot be swapped as in Python. Instead the batch_norm operator gets a kernel of ours, which
// knows converted layers by their tensors and leaves all others to LibTorch. That also reaches
// into TorchScript.
class ConvertedLayers {
 public:
  static ConvertedLayers& instance() {
    static auto* const kOnly = new ConvertedLayers;  // its groups must not close at exit
    return *kOnly;
  }

  void add(const at::Tensor& tensor, const Group& group) {
    const std::scoped_lock lock(mutex_);
    std::erase_if(layers_, [](const auto& entry) { return entry.second.tensor.expired(); });
    layers_.insert_or_assign(tensor.unsafeGetTensorImpl(),
                             Layer{WeakTensor(tensor.getIntrusivePtr()), group});
  }

 private:
  using MaybeTensor = std::optional<at::Tensor>;
  using WeakTensor = c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>;

  struct Layer {
    WeakTensor tensor;  // keeps its address from being used again
    Group group;
  };

  ConvertedLayers() {
    for (const auto key : {c10::DispatchKey::AutogradCPU, c10::DispatchKey::AutogradCUDA})
      library_.impl("batch_norm", torch::dispatch(key, TORCH_FN(kernel)));
  }

  std::optional<Group> group_of(const at::Tensor& tensor) {
    const std::scoped_lock lock(mutex_);
    const auto found = layers_.find(tensor.unsafeGetTensorImpl());
    return found == layers_.end() ? std::nullopt : std::optional(found->second.group);
  }

  static at::Tensor kernel(const at::Tensor& input, const MaybeTensor& weight,
                           const MaybeTensor& bias, const MaybeTensor& running_mean,
                           const MaybeTensor& running_var, bool training, double momentum,
                           double eps, bool cudnn_enabled) {
    const at::Tensor none;
    const at::Tensor mean = running_mean.value_or(none);
    auto group = instance().group_of(mean.defined() ? mean : weight.value_or(none));
    if (!training || !group) {
      return at::native::batch_norm(input, weight, bias, running_mean, running_var, training,
                                    momentum, eps, cudnn_enabled);
    }
    return detail::batch_norm(
        input, weight.value_or(none), bias.value_or(none),
        {mean, running_var.value_or(none), true, momentum, eps, std::move(group)});
  }

  torch::Library library_{torch::Library::IMPL, "aten", std::nullopt, __FILE__, __LINE__};
  std::mutex mutex_;
  std::unordered_map<const void*, Layer> layers_;
};

/// The tensor by which the operator will know `layer`, if that is a BatchNorm.
at::Tensor mark_of(torch::nn::Module& layer, const std::string& name) {
  const auto buffers = layer.named_buffers(/*recurse=*/false);
  if (const at::Tensor* mean = buffers.find("running_mean"); mean != nullptr && mean->defined())
    return *mean;
  if (layer.as<torch::nn::BatchNorm1d>() == nullptr &&
      layer.as<torch::nn::BatchNorm2d>() == nullptr &&
      layer.as<torch::nn::BatchNorm3d>() == nullptr) {
    return {};
  }
  const auto parameters = layer.named_parameters(/*recurse=*/false);
  if (const at::Tensor* weight = parameters.find("weight"); weight != nullptr && weight->defined())
    return *weight;
  throw InputError(
      "cannot convert the BatchNorm '" + name +
      "', which has neither weights nor running statistics; make it a dtrain::SyncBatchNorm");
}

int convert_within(torch::nn::Module& layer, const std::string& name, const Group& group) {
  int count = 0;
  if (auto* const ours = layer.as<SyncBatchNorm>()) {
    ours->group = group;
    ++count;
  } else if (const at::Tensor mark = mark_of(layer, name); mark.defined()) {
    ConvertedLayers::instance().add(mark, group);
    ++count;
  }
  for (const auto& child : layer.named_children())
    count += convert_within(*child.value(), name.empty() ? child.key() : name + "." + child.key(),
                            group);
  return count;
}

}  // namespace

SyncBatchNormImpl::SyncBatchNormImpl(const torch::nn::BatchNormOptions& settings,
                                     std::optional<Group> ranks)
    : options(settings), group(std::move(ranks)) {
  const std::int64_t channels = options.num_features();
  if (options.affine()) {
    weight = register_parameter("weight", at::ones({channels}));
    bias = register_parameter("bias", at::zeros({channels}));
  }
  if (options.track_running_stats()) {
    running_mean = register_buffer("running_mean", at::zeros({channels}));
    running_var = register_buffer("running_var", at::ones({channels}));
    num_batches_tracked = register_buffer("num_batches_tracked", at::zeros({}, at::kLong));
  }
}

at::Tensor SyncBatchNormImpl::forward_with(const at::Tensor& input, AfterNorm after) {
  TORCH_CHECK(input.dim() >= 2, "BatchNorm expects [batch, channels, ...], not ", input.sizes());
  detail::NormCall call{.running_mean = running_mean,
                        .running_var = running_var,
                        .uses_batch_statistics = is_training() || !running_mean.defined(),
                        .momentum = options.momentum().value_or(0),
                        .eps = options.eps(),
                        .group = group,
                        .after = after};
  if (is_training() && running_mean.defined()) {
    num_batches_tracked.add_(1);
    if (!options.momentum()) call.momentum = 1 / num_batches_tracked.item<double>();
  }
  return detail::batch_norm(input, weight, bias, call);
}

int convert_sync_batchnorm(torch::nn::Module& model, const Group& group) {
  return convert_within(model, "", group);
}

Group sync_batchnorm_group(const Group& group, std::int64_t size) {
  if (size == 0 || size >= group.size()) return group;
  return group.split(size < 0 ? group.node_rank() : group.rank() / size);
}

}  // namespace dtrain
