// The format tokens. A sample is a window of `context` + 1 tokens, the last of which is the first
// of the next window. kNoToken fills a window that is not full.
#include <algorithm>

#include "dtrain/checkpoint/safetensors.h"
#include "dtrain/data/fingerprint.h"
#include "dtrain/data/readers.h"
#include "dtrain/encoding.h"
#include "dtrain/text.h"

namespace dtrain::detail {
namespace {

constexpr std::int64_t kByteValues = 256;

bool holds_text(const fs::path& file) { return to_lower(file.extension().native()) != ".bin"; }
std::string type_of_tokens(const fs::path& file) { return holds_text(file) ? "uint8" : "uint16"; }

class TokenFile {
 public:
  explicit TokenFile(fs::path path)
      : path_(std::move(path)), file_(map_input(path_)), is_text_(holds_text(path_)) {
    if (!is_text_ && file_->bytes().size() % 2 != 0)
      formats::refuse(path_,
                      "has an odd number of bytes, so it is not tokens of uint16; write it again");
  }

  std::int64_t size() const { return std::ssize(file_->bytes()) / (is_text_ ? 1 : 2); }

  std::int32_t operator[](std::int64_t index) const {
    const char* const first = file_->bytes().data();
    return is_text_ ? static_cast<std::uint8_t>(first[index])
                    : reinterpret_cast<const std::uint16_t*>(first)[index];
  }

  std::int64_t vocabulary() const {
    if (is_text_ || size() == 0) return kByteValues;
    return 1 + std::ranges::max(std::span(
                   reinterpret_cast<const std::uint16_t*>(file_->bytes().data()), size()));
  }

  Dataset windows(std::int64_t context, std::int64_t vocabulary, Targets targets) const {
    const std::int64_t inputs = targets == Targets::kNeeded ? size() - 1 : size();
    if (inputs < 1) formats::refuse(path_, strf("has only {}", count_of(size(), "token")));
    const auto read = [*this, context, vocabulary](const at::Tensor& indices) {
      const at::Tensor tokens = at::full({indices.numel(), context + 1}, kNoToken, at::kInt);
      for (std::int64_t row = 0; row < indices.numel(); ++row) {
        const std::int64_t first = indices.accessor<std::int64_t, 1>()[row] * context;
        auto* out = tokens.data_ptr<std::int32_t>() + (row * (context + 1));
        for (std::int64_t at = first; at < std::min(first + context + 1, size()); ++at) {
          *out++ = (*this)[at];
          if ((*this)[at] < vocabulary) continue;
          formats::refuse(path_,
                          strf("has the token {} at index {}, but the model knows only {} tokens",
                               (*this)[at], at, vocabulary));
        }
      }
      return TensorMap{{kTokens, tokens}};
    };
    return Dataset::from_reader((inputs + context - 1) / context, {context}, read)
        .identified_as({fingerprint_of_bytes(file_->bytes())});
  }

 private:
  fs::path path_;
  std::shared_ptr<const MappedFile> file_;
  bool is_text_;
};

/// The end of each line, as much as fits a window.
Samples read_prompts(const fs::path& file, std::int64_t context, std::int64_t vocabulary) {
  std::vector<std::string> lines = split(plain_text(map_input(file)->bytes()), '\n');
  if (!lines.empty() && lines.back().empty()) lines.pop_back();
  if (lines.empty()) formats::refuse(file, "is empty; it needs a line for each prediction");
  const at::Tensor tokens = at::full({std::ssize(lines), context + 1}, kNoToken, at::kInt);
  for (std::int64_t row = 0; const std::string& line : lines) {
    // An empty line asks what follows the end of a line.
    const std::string_view text = line.empty() ? std::string_view("\n") : line;
    const at::Tensor bytes = borrow_bytes(text).slice(0, -context);
    tokens[row++].narrow(0, 0, bytes.numel()).copy_(bytes);
  }
  if (const auto highest = tokens.max().item<int>(); highest >= vocabulary)
    formats::refuse(
        file, strf("has the byte {}, but the model knows only {} tokens", highest, vocabulary));
  return {Dataset::from_tensors({{kTokens, tokens}})};
}

void check_same_kind(const fs::path& file, const DataDescription& description) {
  if (type_of_tokens(file) == description.input_type) return;
  formats::refuse(file,
                  holds_text(file)
                      ? "is text, but the training data is tokens in a .bin file; tokenise it alike"
                      : "holds tokens, but the training data is text; give a text file");
}

}  // namespace

Samples read_tokens(const fs::path& file, const DataConfig& config,
                    const DataDescription& description, Targets targets) {
  check_same_kind(file, description);
  if (targets == Targets::kIgnored && holds_text(file))
    return read_prompts(file, config.context, description.outputs);
  return {TokenFile(file).windows(config.context, description.outputs, targets)};
}

TaskData read_token_parts(const DataConfig& config, std::optional<std::int64_t> vocabulary) {
  std::vector<std::string> warnings;
  const PartPaths paths = find_part_files(config, {".bin", ".txt"}, warnings);
  DataDescription description{.sample_shape = {config.context},
                              .input_type = type_of_tokens(paths.train),
                              .outputs = vocabulary.value_or(0)};
  for (const auto& file : {std::optional(paths.train), paths.validation, paths.test}) {
    if (file && !vocabulary)
      description.outputs = std::max(description.outputs, TokenFile(*file).vocabulary());
  }
  if (holds_text(paths.train) && description.outputs > kByteValues) {
    warnings.push_back(
        strf("{} is read as bytes, which are not the tokens of a model with {}; for a "
             "pretrained one, tokenise the text into a .bin file",
             shown_path(paths.train), description.outputs));
  }
  const auto read = [&](const std::optional<fs::path>& file) {
    return file ? std::optional(read_tokens(*file, config, description, Targets::kNeeded).data)
                : std::nullopt;
  };
  return {*read(paths.train), read(paths.validation), read(paths.test), description, warnings};
}

}  // namespace dtrain::detail
