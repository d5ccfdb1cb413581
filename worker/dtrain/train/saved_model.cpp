#include "dtrain/train/saved_model.h"

#include <nlohmann/json.hpp>

#include "dtrain/checkpoint/safetensors.h"
#include "dtrain/checkpoint/saved_state.h"
#include "dtrain/checkpoint/state_dict.h"
#include "dtrain/config/scalar.h"
#include "dtrain/error.h"
#include "dtrain/json.h"
#include "dtrain/log/logger.h"
#include "dtrain/text.h"
#include "runtime/checkpoint/folder.h"

namespace dtrain::detail {
namespace {

// It belongs to the loss, so the model's own tensors lack it. It goes into their metadata.
constexpr const char* kLogTemperature = "log_temperature";

at::Tensor temperature_of(Task& task) {
  const auto parameters = task.named_parameters();
  const at::Tensor* const found = parameters.find(strf("loss.{}", kLogTemperature));
  return found != nullptr ? found->detach() : at::Tensor();
}

Json transformers_config(const TaskRequest& request) {
  const ModelConfig& model = request.config.model;
  Json config{{"model_type", "gpt2"},
              {"architectures", {"GPT2LMHeadModel"}},
              {"vocab_size", request.description.outputs},
              {"n_positions", model.positions.value_or(request.sample_shape[0])},
              {"n_embd", model.width},
              {"n_layer", model.depth},
              {"n_head", model.heads}};
  constexpr std::int64_t kEndOfText = 50256;  // the default of both
  if (request.description.outputs <= kEndOfText)
    config["bos_token_id"] = config["eos_token_id"] = nullptr;
  return config;
}

/// The folder of a checkpoint, or model.safetensors.
fs::path find_weights(const RunDirectory& run, WhichWeights which) {
  const std::string name = in_quotes(shown_path(run.root()));
  if (which == WhichWeights::kBest) {
    if (const fs::path best = best_in(run.checkpoints()); is_checkpoint(best))
      return fs::canonical(best);
    throw InputError(strf("{} has no best checkpoint; use --weights last", name));
  }
  const auto checkpoints = runtime::CheckpointFolder(run.checkpoints()).list();
  if (checkpoints.empty() && !is_present(run.model()))
    throw InputError(strf("{} has neither model.safetensors nor a checkpoint yet", name));
  if (!is_present(run.model())) return checkpoints[0].path;
  // A run that was resumed and stopped again has gone beyond its model.safetensors.
  const auto step =
      to_integer(decode_safetensors(map_input(run.model())->bytes(), run.model()).metadata["step"]);
  return checkpoints.empty() || step >= checkpoints[0].step ? run.model() : checkpoints[0].path;
}

}  // namespace

void save_description(const RunDirectory& run, const TaskRequest& request) try {
  fs::create_directories(run.root());
  replace_file(run.description(), write_description(request.description, request.config),
               Durability::kProcessCrash);
  if (request.config.model.name == ModelName::kGpt)
    replace_file(run.gpt_config(), to_text(transformers_config(request), 2) + '\n',
                 Durability::kProcessCrash);
} catch (const std::system_error& error) {
  log_warning(error.what(), "; dtrain predict will need the training data");
}

void save_final_weights(const RunDirectory& run, Task& task, std::int64_t step) {
  Metadata metadata{{"format", "pt"}, {"step", std::to_string(step)}};
  if (const at::Tensor temperature = temperature_of(task); temperature.defined())
    metadata[kLogTemperature] = config::format_number(temperature.item<double>());
  save_safetensors(run.model(), state_dict(task.saved_model()), metadata);
}

std::string pack_weights(const RunDirectory& run, const Config& config, WhichWeights which) {
  const fs::path source = find_weights(run, which);
  std::shared_ptr<const MappedFile> file;
  DecodedSafetensors weights;
  if (source == run.model()) {
    file = map_input(source);
    weights = decode_safetensors(file->bytes(), source);
  } else {
    weights.tensors = load_from_checkpoint(source, "model");
    if (config.loss.learn_temperature) {
      weights.metadata[kLogTemperature] = config::format_number(
          load_from_checkpoint(source, "loss").at(kLogTemperature).item<double>());
    }
  }
  weights.metadata["source"] = shown_path(source);
  std::string packed;
  write_safetensors(weights.tensors, weights.metadata,
                    [&](std::string_view bytes) { packed += bytes; });
  return packed;
}

std::string unpack_weights(const std::string& packed, Task& task) {
  auto [tensors, metadata] = decode_safetensors(packed, "the weights");
  load_state_dict(task.saved_model(), tensors, metadata["source"]);
  if (const at::Tensor temperature = temperature_of(task); temperature.defined()) {
    const auto value = config::parse_number(metadata[kLogTemperature]);
    if (!value && is_main_rank())
      log_warning(metadata["source"], " lacks the learnt temperature, so 1 is used");
    temperature.fill_(value.value_or(0));
  }
  return metadata["source"];
}

}  // namespace dtrain::detail
