#include <torch/csrc/jit/python/update_graph_executor_opt.h>
#include <torch/csrc/jit/serialization/import.h>

#include "dtrain/formats/array.h"
#include "dtrain/models/architectures.h"
#include "dtrain/text.h"

namespace dtrain::detail {
namespace {

/// Registers the script's own tensors in `mirror`, under the same names.
void mirror_tensors(const torch::jit::Module& script, torch::nn::Module& mirror) {
  for (const auto& [name, tensor] : script.named_parameters(/*recurse=*/false))
    mirror.register_parameter(name, tensor, tensor.requires_grad());
  for (const auto& [name, tensor] : script.named_buffers(/*recurse=*/false))
    mirror.register_buffer(name, tensor);
  for (const auto& [name, child] : script.named_children())
    mirror_tensors(child, *add_container(mirror, name));
}

std::string last_line_of(std::string_view message) {
  message = trim(message);
  return printable(message.substr(message.rfind('\n') + 1));
}

class ScriptedModel final : public Classifier {
 public:
  ScriptedModel(const torch::jit::Module& script, const ModelRequest& request) : script_(script) {
    mirror_tensors(script_, *this);
    for (const auto& buffer : named_buffers())
      needs_every_rank_ |= buffer.key().ends_with("running_mean");
    check_fits(request);
  }

  void train(bool on) override {
    Classifier::train(on);
    script_.train(on);
    for (auto part : script_.named_modules()) {
      if (std::ranges::count(frozen_norms, part.name) > 0) part.value.eval();
    }
  }

  at::Tensor forward(const at::Tensor& inputs) override {
    if (inputs.size(0) > 0 || needs_every_rank_) return run(inputs);
    // `x.view(n, -1)` and its like fail on an empty batch, whose gradients are known to be zero.
    at::Tensor scores = inputs.new_zeros({0, outputs_});
    for (const at::Tensor& parameter : parameters()) scores = scores + parameter.sum();
    return scores;
  }

 private:
  at::Tensor run(const at::Tensor& inputs) {
    // The optimiser rewrites the graph after some runs, which a resumed run would do at other
    // steps.
    const torch::jit::GraphOptimizerEnabledGuard as_written(false);
    return script_.forward({inputs}).toTensor();
  }

  void check_fits(const ModelRequest& request) {
    std::vector<std::int64_t> shape = request.sample_shape;
    shape.insert(shape.begin(), 2);
    const at::NoGradGuard no_grad;
    at::Tensor scores;
    script_.eval();
    try {
      scores = run(at::zeros(shape, request.device));
    } catch (const c10::Error& error) {
      request.require(false, printable(request.config.path.native()) + ": " +
                                 last_line_of(error.what_without_backtrace()));
    } catch (const std::exception& error) {
      request.require(false,
                      printable(request.config.path.native()) + ": " + last_line_of(error.what()));
    }
    script_.train();
    if (scores.dim() != 2 || scores.size(1) < request.classes) {
      formats::refuse(request.config.path,
                      c10::str("gives the shape ", scores.sizes(),
                               " for 2 samples, but the data has ", request.classes, " classes"));
    }
    outputs_ = scores.size(1);
  }

  torch::jit::Module script_;
  bool needs_every_rank_ = false;  // its BatchNorm may be synchronised
  std::int64_t outputs_ = 0;
};

torch::jit::Module read_script(const ModelRequest& request) {
  try {
    return torch::jit::load(request.config.path.native(), request.device);
  } catch (const std::exception&) {
    formats::refuse(request.config.path,
                    "is not a TorchScript file that this LibTorch reads; write it with "
                    "torch.jit.script(model).save(path)");
  }
}

}  // namespace

std::shared_ptr<Classifier> load_torchscript(const ModelRequest& request) {
  return std::make_shared<ScriptedModel>(read_script(request), request);
}

}  // namespace dtrain::detail
