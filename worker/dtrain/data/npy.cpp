#include <algorithm>
#include <cstring>

#include "dtrain/checkpoint/safetensors.h"
#include "dtrain/data/readers.h"
#include "dtrain/formats/array_files.h"
#include "dtrain/text.h"

namespace dtrain {
namespace {

using Words = std::vector<std::string>;

const Words kInputWords{"images", "x", "inputs", "data"};
const Words kLabelWords{"labels", "y", "targets"};

/// `train_images.npy`, `x_train.npy`, `Train-Labels.NPY` and so on; without a `part`, `x.npy`.
std::optional<fs::path> find_npy(const fs::path& folder, const std::string& part,
                                 const Words& contents) {
  std::vector<fs::path> matches;
  for (const fs::path& file : detail::visible_entries(folder)) {
    Words words = split(replace_all(to_lower(file.stem().native()), "-", "_"), '_');
    if (to_lower(file.extension().native()) == ".npy" &&
        std::erase(words, part) == (part.empty() ? 0 : 1) && words.size() == 1 &&
        std::ranges::count(contents, words[0]) > 0)
      matches.push_back(file);
  }
  if (matches.size() > 1) {
    formats::refuse(folder, strf("has both {} and {}; keep one of them",
                                 in_quotes(matches[0].filename().native()),
                                 in_quotes(matches[1].filename().native())));
  }
  return matches.empty() ? std::nullopt : std::optional(matches[0]);
}

[[noreturn]] void refuse_without_array(const fs::path& folder, const std::string& part,
                                       const std::string& content) {
  formats::refuse(folder,
                  strf("has no {}{}{}.npy; it needs train_images, train_labels, test_images and "
                       "test_labels, or only images and labels",
                       part, part.empty() ? "" : "_", content));
}

/// The first of the `parts` that the folder has.
std::optional<detail::LabelledArrays> map_part(const fs::path& folder, const Words& parts) {
  for (const std::string& part : parts) {
    const auto inputs = find_npy(folder, part, kInputWords);
    const auto labels = find_npy(folder, part, kLabelWords);
    if (inputs && labels) return {{detail::read_npy(*inputs), detail::read_npy(*labels)}};
    if (inputs || labels)
      refuse_without_array(folder, part, inputs ? kLabelWords[0] : kInputWords[0]);
  }
  return std::nullopt;
}

at::Tensor from_long_doubles(std::string_view bytes, formats::NpyArray array) {
  const auto values = std::make_shared<std::vector<double>>(bytes.size() / sizeof(long double));
  for (const char* next = bytes.data(); double& value : *values) {
    long double wide = 0;
    std::memcpy(&wide, std::exchange(next, next + sizeof wide), sizeof wide);
    value = static_cast<double>(wide);
  }
  array.shape.erase(array.is_column_major ? array.shape.begin() : array.shape.end() - 1);
  array.bytes /= 2;
  return detail::tensor_over({reinterpret_cast<const char*>(values->data()), array.bytes}, array,
                             values);
}

// LibTorch has few operators for unsigned types beyond bytes, so they become wider ones.
at::Tensor from_unsigned(const at::Tensor& bits) {
  if (bits.scalar_type() == at::kShort) return bits.view(at::kUInt16).to(at::kInt);
  if (bits.scalar_type() == at::kInt) return bits.view(at::kUInt32).to(at::kLong);
  return bits.view(at::kUInt64).to(at::kDouble);
}

}  // namespace

detail::StoredArray detail::read_npy(const fs::path& file) {
  using Stored = formats::NpyArray::Stored;
  const auto mapped = map_input(file);
  formats::NpyArray array = formats::parse_npy(mapped->bytes(), file);
  std::string_view bytes = mapped->bytes().substr(std::exchange(array.offset, 0));
  std::shared_ptr<const void> owner = mapped;
  if (array.is_big_endian) {
    const auto swapped = std::make_shared<std::string>(bytes);
    const std::size_t item =
        formats::size_of(array.element) * (array.stored == Stored::kLongDouble ? 2 : 1);
    for (std::size_t at = 0; at < swapped->size(); at += item)
      std::ranges::reverse(std::span(*swapped).subspan(at, item));
    bytes = *swapped;
    owner = swapped;
  }
  if (array.stored == Stored::kLongDouble)
    return {file, from_long_doubles(bytes, array), array.type};
  const at::Tensor values = tensor_over(bytes, array, owner);
  return {file, array.stored == Stored::kUnsigned ? from_unsigned(values) : values, array.type};
}

TaskData detail::read_npy_parts(const DataConfig& config, bool has_classes) {
  const auto train = map_part(config.path, {"train", ""});
  if (!train) refuse_without_array(config.path, "train", kInputWords[0]);
  const std::string validation = validation_part(config);
  return parts_from_arrays(*train,
                           validation.empty() ? std::nullopt : map_part(config.path, {validation}),
                           map_part(config.path, test_part_names(config)), has_classes);
}

at::Tensor map_npy(const fs::path& file) { return detail::read_npy(file).values; }

DataSplits load_npy_folder(const fs::path& folder) {
  return load_data({.format = DataFormat::kNpy, .path = folder});
}

}  // namespace dtrain
