#include "dtrain/config/schema.h"

#include <limits>

#include "dtrain/config/scalar.h"
#include "dtrain/text.h"

namespace dtrain {

ModelConfig with_default_widths(ModelConfig model) {
  using Widths = std::vector<std::int64_t>;
  const bool is_convnet = model.name == ModelName::kConvnet;
  if (model.channels.empty() && is_convnet) model.channels = {16, 32};
  if (model.hidden.empty() && (is_convnet || model.name == ModelName::kMlp))
    model.hidden = is_convnet ? Widths{128} : Widths{512, 256};
  return model;
}

namespace config {
namespace {

using Fields = std::vector<Field>;

constexpr IntegerRange kPositive{.min = 1};
constexpr IntegerRange kWidth{.min = 1, .max = 1 << 20};
constexpr NumberRange kBelowOne{.below = 1};
constexpr NumberRange kUpToOne{.at_most = 1};
constexpr NumberRange kAboveZero{.min = 1e-30};

Binding share_or_part(std::string& target) {
  const std::string type = "a share such as 0.1, a number of samples, or the name of a part";
  return text(target, type, [type](const std::string& value) {
    const auto number = parse_number(value);
    const bool is_usable =
        number ? *number >= 0 && (*number < 1 || parse_integer(value))
               : value.find_first_of("%,") == std::string::npos && !parse_boolean(value);
    if (!is_usable) reject(type, value);
  });
}

Binding weights_or_balanced(LossConfig& loss) {
  const Binding list = numbers(loss.class_weights, {});
  return {
      "a list of numbers, or balanced", list.shape,
      [&loss, list](const Node& node, const fs::path& base) {
        loss.balances_classes = to_lower(node.text) == "balanced";
        if (node.kind == Node::Kind::kScalar && !loss.balances_classes)
          reject("a list with a number for each class, or balanced", node.text);
        list.assign(loss.balances_classes ? Node{} : node, base);
      },
      [&loss, list] { return loss.balances_classes ? Node::string("balanced") : list.current(); },
      [list] { return strf(R"({{"anyOf": [{}, {{"const": "balanced"}}]}})", list.json_schema()); }};
}

Fields data_fields(DataConfig& data) {
  constexpr IntegerRange kSamples{.min = 1, .max = 10'000'000};
  return {
      {"data.format",
       choice(data.format, {"idx", "cifar10", "image_folder", "npy", "generated", "csv", "tokens"}),
       "How the data is stored; generated is a small built-in image task."},
      {"data.path", path(data.path),
       "The folder that holds the data; for csv and tokens, also one file."},
      {"data.test_share", number(data.test_share, {.min = 0.000001, .below = 1}),
       "The share that is held out for testing, if the data has no test part."},
      {"data.validation", share_or_part(data.validation),
       "Data by which the best checkpoint is chosen: a share or a number of the training samples, "
       "or the name of a part, such as val."},
      {"data.target", text(data.target), "The column of a table that is to be predicted."},
      {"data.ignore", words(data.ignore), "Columns of a table that are left out."},
      {"data.categorical", words(data.categorical),
       "Columns of a table that name categories. Each category becomes an input of 0 or 1."},
      {"data.missing", choice(data.missing, {"refuse", "drop", "mean"}),
       "What a missing value in a table leads to: an error, a row left out, or its column's mean."},
      {"data.context", integer(data.context, kWidth),
       "Tokens in a sample. With Hugging Face's weights, the default is as many as they allow."},
      {"data.pictures", choice(data.pictures, {"all", "png_jpeg"}),
       "The kinds that are read from an image folder. A resumed run keeps its own."},
      {"data.train_samples", integer(data.train_samples, kSamples),
       "Training images that the generated format makes."},
      {"data.test_samples", integer(data.test_samples, kSamples),
       "Test images that the generated format makes."},
      {"data.channels", integer(data.channels, {.min = 1, .max = 3}),
       "1 or 3: what an image folder's pictures are converted to."},
      {"data.resize", integers(data.resize, {.min = 1, .max = 1 << 14}),
       "[height, width], or one number for both. An image folder's default is the size of its "
       "first picture."},
      {"data.mean", numbers(data.mean, {.min = -1e30}),
       "Subtracted from each channel, after bytes are scaled to 0..1."},
      {"data.std", numbers(data.std, kAboveZero), "Then divides each channel."},
      {"data.augment", choices(data.augment, {"flip", "pad_crop", "resized_crop", "jitter"}),
       "Random changes to training images."},
      {"data.pad", integer(data.pad, {.max = 1 << 14}),
       "Black pixels that pad_crop adds on each side."},
      {"data.min_area", number(data.min_area, {.min = 0.001, .at_most = 1}),
       "The smallest share of an image that resized_crop keeps."},
      {"data.workers", integer(data.workers, {.max = 256}),
       "Threads of each rank that prepare batches ahead; by default 2 for an image folder or a "
       "GPU, else 0."},
      {"data.on_device", choice(data.on_device, {"auto", "always", "never"}),
       "Keep the samples on the device, and augment them there. auto does so on a GPU if they take "
       "under a quarter of its memory, except for an image folder."},
  };
}

Fields model_fields(ModelConfig& model) {
  return {
      {"model.name",
       choice(model.name, {"mlp", "convnet", "resnet18", "vit", "torchscript", "gpt"}),
       "The architecture. It must be given."},
      {"model.channels", integers(model.channels, kWidth),
       "Channels of each convnet block; by default [16, 32]."},
      {"model.hidden", integers(model.hidden, kWidth),
       "Widths of the hidden layers; by default [512, 256] for mlp and [128] for convnet."},
      {"model.dropout", number(model.dropout, kBelowOne),
       "Dropout before the last layer; in a gpt, on the embeddings and on each residual branch."},
      {"model.patch", integer(model.patch, kWidth), "The side of a vit's patches."},
      {"model.width", integer(model.width, kWidth), "The width of the tokens of a vit or a gpt."},
      {"model.depth", integer(model.depth, {.min = 1, .max = 1000}),
       "The blocks of a vit or a gpt."},
      {"model.heads", integer(model.heads, kWidth), "The attention heads of a vit or a gpt."},
      {"model.positions", integer(model.positions, kWidth),
       "The longest sequence that a gpt takes; by default that of its weights, or data.context."},
      {"model.vocabulary", integer(model.vocabulary, kWidth),
       "The tokens that a gpt knows; by default those of its weights, or as many as the data "
       "needs."},
      {"model.drop_path", number(model.drop_path, kBelowOne),
       "Stochastic depth of a vit's last block; it rises linearly from 0."},
      {"model.path", path(model.path), "The TorchScript file."},
      {"model.weights", path(model.weights),
       "The initial weights: a safetensors file, a folder with model.safetensors, or a "
       "checkpoint."},
      {"model.freeze", words(model.freeze),
       "Layers that are not trained, such as [conv1, layer1]. A * stands for any text."},
  };
}

Fields loss_fields(LossConfig& loss, TeacherConfig& teacher) {
  return {
      {"loss.name", choice(loss.name, {"cross_entropy", "dino", "swav", "mse"}),
       "mse predicts numbers. dino and swav learn without labels, from a momentum teacher."},
      {"loss.class_weights", weights_or_balanced(loss),
       "How much each class counts in training. With balanced, all count equally in sum."},
      {"loss.label_smoothing", number(loss.label_smoothing, kBelowOne), "For cross_entropy."},
      {"loss.learn_temperature", boolean(loss.learn_temperature),
       "cross_entropy scales the scores by a parameter that is trained with the model."},
      {"loss.hidden", integer(loss.hidden, kWidth), "The width of the dino or swav head."},
      {"loss.outputs", integer(loss.outputs, kWidth), "The head's prototypes."},
      {"loss.temperature", number(loss.temperature, kAboveZero), "The student's temperature."},
      {"loss.teacher_temperature", number(loss.teacher_temperature, kAboveZero),
       "The teacher's temperature; in swav, Sinkhorn's epsilon."},
      {"loss.final_teacher_temperature", number(loss.final_teacher_temperature, kAboveZero),
       "If set, the teacher's temperature moves here linearly over the run."},
      {"teacher.momentum", number(teacher.momentum, kUpToOne),
       "The share of its weights that the teacher keeps at each step."},
      {"teacher.final_momentum", number(teacher.final_momentum, kUpToOne),
       "If set, the momentum moves here along a cosine over the run."},
      {"teacher.buffers", choice(teacher.buffers, {"own", "copy", "average"}),
       "The teacher's BatchNorm statistics: its own, the student's, or their moving average."},
      {"teacher.weights", path(teacher.weights),
       "A checkpoint's teacher.safetensors to start from, in place of the student."},
  };
}

Fields optimizer_fields(OptimizerConfig& optimizer, ScheduleConfig& schedule) {
  return {
      {"optimizer.name", choice(optimizer.name, {"sgd", "adam", "adamw"}),
       "The algorithm, as in torch.optim."},
      {"optimizer.lr", number(optimizer.lr, {}),
       "The peak learning rate, never scaled by the rank count; by default 0.05 for sgd, else "
       "0.001."},
      {"optimizer.momentum", number(optimizer.momentum, kBelowOne), "SGD's momentum."},
      {"optimizer.nesterov", boolean(optimizer.nesterov), "Use Nesterov momentum."},
      {"optimizer.weight_decay", number(optimizer.weight_decay, {}),
       "An L2 penalty; in adamw, decoupled decay."},
      {"optimizer.betas", numbers(optimizer.betas, kBelowOne), "Adam's two decay rates."},
      {"optimizer.eps", number(optimizer.eps, {}), "Added to Adam's denominator."},
      {"optimizer.zero", boolean(optimizer.zero), "Each rank keeps only its share of the state."},
      {"schedule.name", choice(schedule.name, {"constant", "linear", "cosine"}),
       "How the learning rate falls to 0 after the warm-up, if it does."},
      {"schedule.warmup_epochs", number(schedule.warmup_epochs, {.below = 1e6}),
       "Epochs over which the learning rate rises linearly to its peak."},
  };
}

Fields train_fields(TrainConfig& train, EvalConfig& eval) {
  return {
      {"train.epochs", integer(train.epochs, kPositive),
       "Passes over the training data; by default as many as max_steps needs, or else 1."},
      {"train.max_steps", integer(train.max_steps, kPositive),
       "Stop after this many steps. If epochs is set, the schedule still spans all of them."},
      {"train.batch_size", integer(train.batch_size, kPositive),
       "Samples per optimizer step, all ranks together."},
      {"train.drop_last", boolean(train.drop_last), "Leave out an epoch's last, smaller batch."},
      {"train.accumulate", integer(train.accumulate, kPositive),
       "Work through each batch in this many parts, to save memory."},
      {"train.precision", choice(train.precision, {"fp32", "bf16", "fp16"}),
       "bf16 and fp16 use autocast; fp16 also scales the loss."},
      {"train.clip_grad_norm", number(train.clip_grad_norm, kAboveZero),
       "The largest norm of all gradients together."},
      {"train.log_every", integer(train.log_every, kPositive),
       "Steps between training lines in metrics.jsonl."},
      {"train.patience", integer(train.patience, kPositive),
       "Stop early after this many evaluations without a better checkpoint.best figure."},
      {"train.min_delta", number(train.min_delta, {}),
       "By how much the figure must improve to count as better for train.patience."},
      {"train.cuda_graph", boolean(train.cuda_graph),
       "On a GPU, capture the step in a CUDA graph and replay it."},
      {"train.deterministic", boolean(train.deterministic),
       "Use only kernels that repeat their results, so that a resume is exact on a GPU too."},
      {"eval.every_epochs", integer(eval.every_epochs, kPositive),
       "Epochs between evaluations. There is always one at the end."},
      {"eval.metrics",
       choices(eval.metrics, {"top_k", "precision", "recall", "f1", "confusion_matrix"}),
       "For classes: what to report besides loss and accuracy."},
      {"eval.top_k", integer(eval.top_k, kPositive), "The k of top_k."},
      {"eval.neighbours", integer(eval.neighbours, kPositive),
       "The k of the k-NN vote that evaluates dino and swav."},
      {"eval.bank_samples", integer(eval.bank_samples, kPositive),
       "Training samples, evenly spaced, among which neighbours are sought."},
  };
}

Fields ddp_fields(DdpConfig& ddp) {
  return {
      {"ddp.backend", choice(ddp.backend, {"auto", "gloo", "nccl"}),
       "auto is NCCL with a GPU per rank, else shared memory within a node and Gloo between."},
      {"ddp.sync_batchnorm", boolean(ddp.sync_batchnorm),
       "BatchNorm uses the statistics of the whole batch."},
      {"ddp.sync_batchnorm_group", integer(ddp.sync_batchnorm_group, {.min = -1}),
       "Consecutive ranks that share those statistics: 0 for all, -1 for each node's."},
      {"ddp.broadcast_buffers",
       choice(ddp.broadcast_buffers, {"disabled", "forward_pass", "before_eval"}),
       "When rank 0's buffers replace those of the other ranks."},
      {"ddp.find_unused_parameters", boolean(ddp.find_unused_parameters),
       "Allow parameters that a step does not use."},
      {"ddp.bucket_cap_mb", number(ddp.bucket_cap_mb, {.below = 1e6}),
       "MiB of gradients that are reduced in one call."},
      {"ddp.grad_compress", choice(ddp.grad_compress, {"none", "fp16", "bf16"}),
       "The type in which gradients travel."},
      {"ddp.sharded", boolean(ddp.sharded),
       "Reduce each gradient only to its owner. Needs optimizer.zero."},
      {"ddp.timeout", number(ddp.timeout, {.min = 0.001, .below = 1e7}),
       "Seconds that a rank waits for the others in a collective."},
  };
}

Fields checkpoint_fields(CheckpointConfig& checkpoint) {
  return {
      {"checkpoint.enabled", boolean(checkpoint.enabled),
       "Without checkpoints, a restart trains from the beginning."},
      {"checkpoint.every_steps", integer(checkpoint.every_steps, kPositive),
       "Save at every multiple of this. One is always saved after an evaluation."},
      {"checkpoint.every_seconds", number(checkpoint.every_seconds, {.below = 1e7}),
       "Save when the last checkpoint is this old; 0 for never."},
      {"checkpoint.keep", integer(checkpoint.keep, kPositive),
       "How many of the latest checkpoints stay."},
      {"checkpoint.keep_every", integer(checkpoint.keep_every, kPositive),
       "Save every Nth step, and keep it for good."},
      {"checkpoint.best",
       choice(checkpoint.best, {"accuracy", "loss", "top_k", "precision", "recall", "f1", "none"}),
       "The checkpoint with the best validation figure of this kind stays too; without validation "
       "data, that with the best test figure. For mse and gpt the default is loss."},
  };
}

}  // namespace

std::vector<Field> fields(Config& config) {
  Fields all{
      {"name", text(config.name), "Names the run directory; by default the file's own name."},
      {"seed", integer(config.seed, {.max = std::numeric_limits<std::int64_t>::max()}),
       "Decides the initial weights, the order of samples, augmentation and dropout."},
      {"folds", integer(config.folds, {.min = 2, .max = 1000}),
       "Cross-validate on this many folds of the training data."},
  };
  for (const Fields& section :
       {data_fields(config.data), model_fields(config.model),
        loss_fields(config.loss, config.teacher),
        optimizer_fields(config.optimizer, config.schedule),
        train_fields(config.train, config.eval), ddp_fields(config.ddp),
        checkpoint_fields(config.checkpoint), launch_fields(config.launch)}) {
    all.insert(all.end(), section.begin(), section.end());
  }
  return all;
}

}  // namespace config
}  // namespace dtrain
