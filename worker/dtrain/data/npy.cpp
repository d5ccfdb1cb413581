#include <algorithm>

#include "dtrain/checkpoint/safetensors.h"
#include "dtrain/data/readers.h"
#include "dtrain/formats/array_files.h"
#include "dtrain/text.h"

namespace dtrain {
namespace {

using Words = std::vector<std::string>;

/// `train_images.npy`, `x_train.npy`, `Train-Labels.NPY` and so on.
fs::path find_npy(const fs::path& folder, const Words& splits, const Words& contents) {
  std::vector<fs::path> matches;
  for (const fs::path& file : list_directory(folder)) {
    const Words words = split(replace_all(to_lower(file.stem().native()), "-", "_"), '_');
    const auto has_one_of = [&](const Words& wanted) {
      return std::ranges::find_first_of(words, wanted) != words.end();
    };
    if (to_lower(file.extension().native()) == ".npy" && words.size() == 2 && has_one_of(splits) &&
        has_one_of(contents))
      matches.push_back(file);
  }
  if (matches.empty()) {
    formats::refuse(
        folder,
        strf("has no {}_{}.npy; it needs train_images, train_labels, test_images and test_labels",
             splits[0], contents[0]));
  }
  if (matches.size() > 1) {
    formats::refuse(folder, strf("has both {} and {}; keep one of them",
                                 in_quotes(matches[0].filename().native()),
                                 in_quotes(matches[1].filename().native())));
  }
  return matches[0];
}

detail::LabelledArrays map_split(const fs::path& folder, const Words& splits) {
  const fs::path inputs = find_npy(folder, splits, {"images", "x", "inputs", "data"});
  const fs::path labels = find_npy(folder, splits, {"labels", "y", "targets"});
  return {inputs, map_npy(inputs), labels, map_npy(labels)};
}

}  // namespace

at::Tensor map_npy(const fs::path& file) {
  const auto mapped = detail::map_input(file);
  return detail::tensor_over(mapped->bytes(), formats::parse_npy(mapped->bytes(), file), mapped);
}

DataSplits load_npy_folder(const fs::path& folder) {
  const detail::LabelledArrays train = map_split(folder, {"train"});
  return detail::splits_from_arrays(train, map_split(folder, {"test"}));
}

}  // namespace dtrain
