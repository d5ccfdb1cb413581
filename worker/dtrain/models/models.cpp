#include "dtrain/models/models.h"

#include <fnmatch.h>

#include <algorithm>

#include "dtrain/checkpoint/state_dict.h"
#include "dtrain/error.h"
#include "dtrain/log/logger.h"
#include "dtrain/models/architectures.h"
#include "dtrain/text.h"

namespace dtrain {
namespace {

std::shared_ptr<Classifier> build(const detail::ModelRequest& request) {
  switch (request.config.name) {
    case ModelName::kResnet18:
      return detail::make_resnet18(request);
    case ModelName::kVit:
      return detail::make_vit(request);
    case ModelName::kGpt:
      return detail::make_gpt(request);
    case ModelName::kTorchScript:
      return detail::load_torchscript(request);
    case ModelName::kMlp:
    case ModelName::kConvnet:
      break;
  }
  return detail::make_layer_stack(request);
}

// Weights for other classes, or for none, are how fine-tuning begins.
void load_initial_weights(Classifier& model, const ModelConfig& config) {
  const fs::path& file = config.weights;
  TensorMap saved = detail::read_weights(file, "model");
  if (config.name == ModelName::kGpt) saved = detail::with_gpt_names(saved, file);
  const TensorMap own = state_dict(model);
  const std::string last = model.output_layer + ".weight";
  if (own.contains(last) &&
      (!saved.contains(last) || saved[last].sizes() != own.at(last).sizes())) {
    for (const std::string& name : {last, model.output_layer + ".bias"}) saved[name] = own.at(name);
    log_info(shown_path(file), " has no ", model.output_layer,
             " for these classes, so that layer starts anew");
  }
  load_state_dict(model, saved, printable(file.native()));
}

bool is_within(const std::string& name, const std::string& layer) {
  return ::fnmatch(layer.c_str(), name.c_str(), 0) == 0 ||
         ::fnmatch((layer + ".*").c_str(), name.c_str(), 0) == 0;
}

void freeze(Classifier& model, const std::vector<std::string>& layers) {
  constexpr std::string_view kStatistics = ".running_mean";
  const auto parameters = model.named_parameters();
  for (const std::string& layer : layers) {
    std::vector<std::string> names;
    bool is_found = false;
    for (const auto& parameter : parameters) {
      for (std::size_t dot = 0; (dot = parameter.key().find('.', dot + 1)) != std::string::npos;)
        names.push_back(parameter.key().substr(0, dot));
      if (!is_within(parameter.key(), layer)) continue;
      parameter->set_requires_grad(false);
      is_found = true;
    }
    if (!is_found) {
      const auto longer = std::ranges::find_if(
          names, [&](const auto& name) { return name.ends_with("." + layer); });
      throw InputError(strf(
          "'model.freeze' has {}, which is no layer of the model; the nearest is {}",
          in_quotes(layer), in_quotes(longer != names.end() ? *longer : nearest(layer, names))));
    }
    for (const std::string& buffer : model.named_buffers().keys()) {
      if (buffer.ends_with(kStatistics) && is_within(buffer, layer))
        model.frozen_norms.push_back(buffer.substr(0, buffer.size() - kStatistics.size()));
    }
  }
  if (std::ranges::none_of(parameters.values(), &at::Tensor::requires_grad))
    throw InputError("'model.freeze' leaves nothing to train; take a layer out of it");
  model.train();
}

}  // namespace

void Classifier::train(bool on) {
  Module::train(on);
  if (frozen_norms.empty()) return;
  const auto parts = named_modules("", /*include_self=*/false);
  for (const std::string& name : frozen_norms) parts[name]->eval();
}

namespace detail {

void ModelRequest::require(bool fits, const std::string& what) const {
  if (!fits)
    throw InputError(
        c10::str("samples of the shape ", at::IntArrayRef(sample_shape), " do not fit ", what));
}

at::Tensor Backbone::forward(const at::Tensor& inputs) {
  const at::Tensor x = dropout_->forward(features(inputs));
  return output_ ? apply_linear(output_, x) : x;
}

void Backbone::add_output(const std::string& name, std::int64_t width,
                          const ModelRequest& request) {
  feature_width = width;
  dropout_ = register_module("dropout", std::make_shared<Dropout>(request.config.dropout));
  if (request.classes == 0) return;
  output_layer = name;
  output_ = register_module(name, torch::nn::Linear(width, request.classes));
}

torch::nn::Conv2d convolution(std::int64_t in, std::int64_t out, std::int64_t side,
                              std::int64_t stride) {
  return torch::nn::Conv2d(
      torch::nn::Conv2dOptions(in, out, side).stride(stride).padding(side / 2).bias(false));
}

std::shared_ptr<torch::nn::Module> add_container(torch::nn::Module& parent,
                                                 const std::string& name) {
  return parent.register_module(name, std::make_shared<torch::nn::Module>());
}

}  // namespace detail

std::shared_ptr<Classifier> make_model(const ModelConfig& config,
                                       const std::vector<std::int64_t>& sample_shape,
                                       std::int64_t classes, c10::Device device) {
  std::shared_ptr<Classifier> model =
      build({with_default_widths(config), sample_shape, classes, device});
  if (!config.weights.empty()) load_initial_weights(*model, config);
  if (!config.freeze.empty()) freeze(*model, config.freeze);
  model->to(device);
  if (config.name == ModelName::kTorchScript) return model;  // it may rely on the usual layout
  // A convolution's output is laid out as its weight is, and channels-last is the fast way.
  for (const at::Tensor& weight : model->parameters()) {
    if (weight.dim() == 4)
      weight.set_data(
          at::empty_like(weight, at::MemoryFormat::ChannelsLast).copy_(weight.detach()));
  }
  return model;
}

}  // namespace dtrain
