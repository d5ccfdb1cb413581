// `dtrain predict`.
#include <unistd.h>

#include <cmath>
#include <cstring>

#include "dtrain/error.h"
#include "dtrain/formats/csv.h"
#include "dtrain/log/logger.h"
#include "dtrain/text.h"
#include "dtrain/train/settings.h"
#include "dtrain/train/trained_model.h"

namespace dtrain::detail {
namespace {

// Better before the work than after it.
void check_output(const ModelUse& use) {
  std::error_code ignored;
  const std::string name = in_quotes(shown_path(use.output));
  if (fs::equivalent(use.input, use.output, ignored))
    throw InputError(strf("--output {} is the input; name another file", name));
  if (fs::is_directory(use.output, ignored))
    throw InputError(strf("--output {} is a folder; name a file", name));
  const fs::path place = fs::exists(use.output, ignored) ? use.output : use.output.parent_path();
  if (::access(place.c_str(), W_OK) != 0)
    throw InputError(strf("cannot write --output {}: {}", name, std::strerror(errno)));
}

/// On rank 0, a row for each sample in order: the numbers, or the likeliest class and its chance.
at::Tensor answer_all(const TrainedModel& model, const Dataset& data, const Group& group) {
  const EvaluateOptions options = evaluate_options(model.config(), group);
  const std::int64_t numbers = std::ssize(model.description().targets);
  std::vector<at::Tensor> indices{at::empty({0}, at::kLong)};
  std::vector<at::Tensor> answers{at::empty({0, numbers > 0 ? numbers : 2}, at::kDouble)};
  model.task().prepare_to_evaluate(options);
  for_each_batch(data, group, options, [&](const LoadedTensors& batch) {
    if (batch.shard.indices.numel() == 0) return;
    at::Tensor answer = model.task().predict(batch.tensors).to(at::kDouble);
    if (numbers == 0) {
      const auto [chance, choice] = answer.softmax(1).max(1);
      answer = at::stack({choice.to(at::kDouble), chance}, 1);
    }
    indices.push_back(batch.shard.indices);
    answers.push_back(answer.cpu());
  });
  const std::vector<at::Tensor> all_indices = group.gather(at::cat(indices));
  const std::vector<at::Tensor> all_answers = group.gather(at::cat(answers));
  return group.rank() == 0 ? at::cat(all_answers).index_select(0, at::cat(all_indices).argsort())
                           : at::Tensor();
}

class PredictionTable {
 public:
  PredictionTable(const DataDescription& description, const Samples& samples, const fs::path& input)
      : description_(description), files_(samples.files), input_(input) {}

  std::string header() const {
    std::vector<std::string> names{"prediction"};
    for (std::size_t more = 2; more <= description_.targets.size(); ++more)
      names.push_back(strf("prediction_{}", more));
    if (description_.targets.empty()) names.emplace_back("probability");
    if (!files_.empty()) names.emplace_back("file");
    return join(names, ",") + '\n';
  }

  std::string row(std::size_t index, std::span<const double> answer) {
    const bool is_known =
        std::ranges::all_of(answer, [](double value) { return std::isfinite(value); });
    unanswered += is_known ? 0 : 1;
    std::vector<std::string> cells;
    for (const double value : answer)
      cells.push_back(is_known ? strf("{:.9g}", value) : formats::csv_cell(""));
    if (const auto& names = description_.class_names;
        is_known && answer[0] < static_cast<double>(names.size()) && !names.empty())
      cells[0] = text_cell(names[static_cast<std::size_t>(answer[0])]);
    if (!files_.empty()) {
      const fs::path file = files_[index];
      cells.push_back(
          text_cell(file == input_ ? file.filename() : file.lexically_relative(input_)));
    }
    return join(cells, ",") + '\n';
  }

  std::int64_t unanswered = 0;
  std::int64_t defused = 0;

 private:
  std::string text_cell(const std::string& text) {
    defused += formats::is_formula(text) ? 1 : 0;
    return formats::csv_cell(text);
  }

  const DataDescription& description_;
  const std::vector<std::string>& files_;
  const fs::path& input_;
};

}  // namespace

void predict_from_run(const ModelUse& use, const Group& group) {
  if (group.rank() == 0) check_output(use);
  const TrainedModel model(use, group);
  const Samples samples =
      read_samples(use.input, model.config(), model.description(), Targets::kIgnored);
  if (group.rank() == 0) std::ranges::for_each(samples.warnings, write_warning);
  const at::Tensor answers = answer_all(model, model.prepared(samples.data), group);
  if (group.rank() != 0) return;
  if (!model.description().columns.empty() && model.config().data.missing == MissingValues::kDrop)
    answers.masked_fill_(samples.data.read_all().at(kInputs).isnan().any(1, /*keepdim=*/true),
                         std::nan(""));

  PredictionTable table(model.description(), samples, use.input);
  replace_file(use.output, Durability::kPowerLoss, [&](const ByteSink& write) {
    std::string text = table.header();
    const auto width = static_cast<std::size_t>(answers.size(1));
    for (std::size_t index = 0; std::cmp_less(index, answers.size(0)); ++index) {
      text += table.row(index, {answers.const_data_ptr<double>() + (index * width), width});
      if (text.size() > 1 << 20) write(std::exchange(text, ""));
    }
    write(text);
  });
  if (table.unanswered > 0)
    log_warning("left the prediction empty for ", count_of(table.unanswered, "input"),
                " with a value that is missing or not finite");
  if (table.defused > 0)
    log_warning("put an apostrophe before ", count_of(table.defused, "name"),
                " that a spreadsheet would run as a formula");
  // The output may be this very stream.
  std::ignore = write_all(STDERR_FILENO,
                          strf("wrote {} to {}, from {}\n", count_of(answers.size(0), "prediction"),
                               shown_path(use.output), model.source()));
}

}  // namespace dtrain::detail
