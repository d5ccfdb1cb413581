#include <algorithm>
#include <map>

#include <ATen/ATen.h>

#include "dtrain/data/fingerprint.h"
#include "dtrain/data/readers.h"
#include "dtrain/error.h"
#include "dtrain/formats/array.h"
#include "dtrain/formats/image.h"
#include "dtrain/text.h"

namespace dtrain {
namespace {

using PicturesByClass = std::map<std::string, std::vector<std::string>>;

/// Lists pictures, and keeps count of what it passes over.
class PictureSearch {
 public:
  explicit PictureSearch(PictureKinds kinds = PictureKinds::kAll) : kinds_(kinds) {}

  void add(const fs::path& entry, std::vector<std::string>& found, int depth = 0) {
    constexpr int kDeepest = 17;  // ends a loop of links
    if (formats::names_a_picture(entry, kinds_)) {
      found.push_back(entry);
    } else if (std::error_code ignored; depth < kDeepest && fs::is_directory(entry, ignored)) {
      for (const fs::path& inner : detail::visible_entries(entry)) add(inner, found, depth + 1);
    } else {
      skip(entry, "other than " + kind_names());
    }
  }

  /// Every class needs a picture if the part is `for_training`.
  PicturesByClass classes_in(const fs::path& part, bool for_training) {
    PicturesByClass classes;
    for (const fs::path& entry : detail::visible_entries(part)) {
      if (std::error_code ignored; !fs::is_directory(entry, ignored)) {
        skip(entry, "outside the folders of the classes");
        continue;
      }
      std::vector<std::string> found;
      for (const fs::path& inner : detail::visible_entries(entry)) add(inner, found, 1);
      if (!found.empty()) {
        classes[entry.filename()] = std::move(found);
      } else if (for_training && kinds_ == PictureKinds::kAll) {
        formats::refuse(
            entry, strf("is a class, but has no {}; add some, or remove the folder", kind_names()));
      } else {
        warnings_.push_back(strf("{} has no {}, and is left out", shown_path(entry), kind_names()));
      }
    }
    if (classes.empty())
      formats::refuse(part, strf("has no {} in a folder for each class", kind_names()));
    return classes;
  }

  void skip(const fs::path& entry, const std::string& reason) {
    ++skipped_.try_emplace(reason, 0, entry).first->second.first;
  }

  std::vector<std::string> warnings() const {
    std::vector<std::string> all = warnings_;
    for (const auto& [reason, files] : skipped_) {
      all.push_back(strf("skipped {} {}, such as {}", count_of(files.first, "file"), reason,
                         shown_path(files.second)));
    }
    return all;
  }

  std::string kind_names() const {
    return kinds_ == PictureKinds::kAll ? "PNG, JPEG, WebP, BMP or TIFF"
                                        : "PNG or JPEG (data.pictures is png_jpeg)";
  }

 private:
  PictureKinds kinds_;
  std::map<std::string, std::pair<std::int64_t, fs::path>> skipped_;  // how many, and the first
  std::vector<std::string> warnings_;
};

/// Without `labels`, the samples have only inputs.
Dataset read_lazily(const std::vector<std::string>& listed, const at::Tensor& labels,
                    const std::vector<std::int64_t>& shape) {
  const auto files = std::make_shared<const std::vector<std::string>>(listed);
  const auto read = [files, labels, shape](const at::Tensor& indices) {
    const at::Tensor images = at::empty({indices.numel(), shape[0], shape[1], shape[2]}, at::kByte);
    for (std::int64_t i = 0; i < indices.numel(); ++i) {
      formats::Picture picture =
          formats::read_picture(files->at(indices.accessor<std::int64_t, 1>()[i]), shape[0]);
      const at::Tensor pixels = at::from_blob(
          picture.pixels.data(), {1, picture.height, picture.width, shape[0]}, at::kByte);
      images[i].copy_(resize_images(pixels.permute({0, 3, 1, 2}), shape[1], shape[2])[0]);
    }
    TensorMap batch{{kInputs, images}};
    if (labels.defined()) batch[kTargets] = labels.index_select(0, indices);
    return batch;
  };
  return Dataset::from_reader(std::ssize(*files), shape, read, labels).with({});
}

Dataset read_classes(const fs::path& part, const PicturesByClass& pictures,
                     const DataDescription& description) {
  constexpr std::int64_t kPicturesRead = 128;
  constexpr std::size_t kBytesOfEach = 64 << 10;
  const std::vector<std::string>& known = description.class_names;
  std::vector<std::string> files;
  std::vector<std::int64_t> numbers;
  for (const auto& [name, paths] : pictures) {
    const auto found = std::ranges::find(known, name);
    if (found == known.end())
      formats::refuse(part, strf("has pictures of {}, but there is no such class in training",
                                 in_quotes(name)));
    files.insert(files.end(), paths.begin(), paths.end());
    numbers.resize(files.size(), found - known.begin());
  }
  const at::Tensor labels = at::tensor(numbers, at::kLong);
  const std::uint32_t fingerprint =
      detail::fingerprint(labels, kPicturesRead, [&](std::int64_t index) {
        try {
          return read_file(files[index], kBytesOfEach);
        } catch (const std::system_error& error) {
          throw InputError(error.what());
        }
      });
  return read_lazily(files, labels, description.sample_shape).identified_as({fingerprint, known});
}

}  // namespace

TaskData detail::read_picture_parts(const DataConfig& config) {
  std::vector<fs::path> unused = visible_entries(config.path);
  const auto take = [&](const std::vector<std::string>& names) -> std::optional<fs::path> {
    for (const std::string& name : names) {
      const auto found = std::ranges::find(
          unused, name, [](const fs::path& entry) { return to_lower(entry.filename().native()); });
      if (found == unused.end()) continue;
      fs::path folder = *found;
      unused.erase(found);
      return folder;
    }
    return std::nullopt;
  };
  const std::optional<fs::path> train = take({"train"});
  const std::optional<fs::path> validation = take({validation_part(config)});
  const std::optional<fs::path> test = take(test_part_names(config));
  if (!train && (validation || test))
    formats::refuse(config.path, "has no folder train; it needs train/<class>/, or only <class>/");

  PictureSearch search(config.pictures);
  const PicturesByClass pictures =
      search.classes_in(train.value_or(config.path), /*for_training=*/true);
  std::vector<std::int64_t> size = config.resize;
  if (size.empty()) {
    const formats::Picture first =
        formats::read_picture(pictures.begin()->second[0], config.channels);
    size = {first.height, first.width};
  }
  DataDescription description{
      {config.channels, size.front(), size.back()}, "uint8", std::ssize(pictures)};
  for (const auto& entry : pictures) description.class_names.push_back(entry.first);
  const auto read = [&](const std::optional<fs::path>& part) {
    return part ? std::optional(read_classes(
                      *part, search.classes_in(*part, /*for_training=*/false), description))
                : std::nullopt;
  };
  TaskData data{read_classes(config.path, pictures, description), read(validation), read(test),
                description, search.warnings()};
  for (const fs::path& entry : unused) {
    if (std::error_code ignored; train && fs::is_directory(entry, ignored))
      data.warnings.push_back(strf("skipped {}, which is no part of the data", shown_path(entry)));
  }
  return data;
}

detail::Samples detail::read_pictures(const fs::path& path, const DataDescription& description,
                                      Targets targets) {
  const std::vector<std::int64_t>& shape = description.sample_shape;
  if (shape.size() != 3 || (shape[0] != 1 && shape[0] != 3))
    formats::refuse(path, strf("cannot give samples of the shape {}; name an .npy file",
                               formats::describe(shape)));
  PictureSearch search;
  if (targets == Targets::kNeeded)
    return {read_classes(path, search.classes_in(path, /*for_training=*/false), description),
            {},
            search.warnings()};
  std::vector<std::string> files;
  search.add(path, files);
  if (files.empty()) formats::refuse(path, "has no " + search.kind_names());
  Samples samples{read_lazily(files, {}, shape), files, search.warnings()};
  check_like_training(path, shape, "uint8", description, samples.warnings);
  return samples;
}

DataSplits load_image_folder(const fs::path& folder, std::int64_t channels,
                             std::vector<std::int64_t> size) {
  return load_data({.format = DataFormat::kImageFolder,
                    .path = folder,
                    .channels = channels,
                    .resize = std::move(size)});
}

}  // namespace dtrain
