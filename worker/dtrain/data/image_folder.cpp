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

struct LabelledFile {
  std::string path;
  std::int64_t label;
};

/// Sorted, and without what file managers and archivers leave.
std::vector<fs::path> visible_entries(const fs::path& folder) {
  std::vector<fs::path> entries = list_directory(folder);
  std::erase_if(entries, [](const fs::path& entry) {
    return entry.filename().native().starts_with('.') || entry.filename() == "__MACOSX";
  });
  std::ranges::sort(entries);
  return entries;
}

void find_pictures(const fs::path& folder, int depth, std::vector<std::string>& found) {
  constexpr int kDeepest = 16;  // ends a loop of links
  for (const fs::path& entry : visible_entries(folder)) {
    const std::string suffix = to_lower(entry.extension().native());
    if (suffix == ".png" || suffix == ".jpg" || suffix == ".jpeg") {
      found.push_back(entry);
    } else if (std::error_code ignored; depth < kDeepest && fs::is_directory(entry, ignored)) {
      find_pictures(entry, depth + 1, found);
    }
  }
}

using PicturesByClass = std::map<std::string, std::vector<std::string>>;

PicturesByClass list_split(const fs::path& root, const std::vector<std::string>& names) {
  for (const std::string& name : names) {
    for (const fs::path& folder : visible_entries(root)) {
      if (to_lower(folder.filename().native()) != name) continue;
      PicturesByClass classes;
      for (const fs::path& entry : visible_entries(folder))
        find_pictures(entry, 0, classes[entry.filename()]);
      std::erase_if(classes, [](const auto& entry) { return entry.second.empty(); });
      if (classes.empty()) formats::refuse(folder, "has no PNG or JPEG in a folder for each class");
      return classes;
    }
  }
  formats::refuse(root,
                  strf("has no folder {}; it needs train/<class>/ and test/<class>/", names[0]));
}

std::vector<LabelledFile> label(const PicturesByClass& split, const PicturesByClass& known,
                                const fs::path& root) {
  std::vector<LabelledFile> files;
  for (const auto& [name, paths] : split) {
    const auto found = known.find(name);
    if (found == known.end())
      formats::refuse(
          root, strf("has test pictures of {}, but no such class under train", in_quotes(name)));
    const auto index = std::distance(known.begin(), found);
    for (const std::string& path : paths) files.push_back({path, index});
  }
  return files;
}

Dataset read_lazily(std::vector<LabelledFile> listed, const std::vector<std::int64_t>& shape) {
  const auto files = std::make_shared<const std::vector<LabelledFile>>(std::move(listed));
  return {
      std::ssize(*files), shape, [files, shape](const at::Tensor& indices) {
        const std::int64_t count = indices.numel();
        Batch batch{at::empty({count, shape[0], shape[1], shape[2]}, at::kByte),
                    at::empty({count}, at::kLong)};
        for (std::int64_t i = 0; i < count; ++i) {
          const LabelledFile& file = files->at(indices.accessor<std::int64_t, 1>()[i]);
          formats::Picture picture = formats::read_picture(file.path, shape[0]);
          const at::Tensor pixels = at::from_blob(
              picture.pixels.data(), {1, picture.height, picture.width, shape[0]}, at::kByte);
          batch.inputs[i].copy_(resize_images(pixels.permute({0, 3, 1, 2}), shape[1], shape[2])[0]);
          batch.targets.data_ptr<std::int64_t>()[i] = file.label;
        }
        return batch;
      }};
}

Dataset read_split(const PicturesByClass& split, const PicturesByClass& known, const fs::path& root,
                   const std::vector<std::int64_t>& shape) {
  constexpr std::int64_t kPicturesRead = 128;
  constexpr std::size_t kBytesOfEach = 64 << 10;
  std::vector<LabelledFile> files = label(split, known, root);
  std::vector<std::int64_t> labels;
  std::ranges::transform(files, std::back_inserter(labels), &LabelledFile::label);
  DataIdentity identity{
      detail::fingerprint(at::tensor(labels, at::kLong), kPicturesRead, [&](std::int64_t index) {
        try {
          return read_file(files[index].path, kBytesOfEach);
        } catch (const std::system_error& error) {
          throw InputError(error.what());
        }
      })};
  for (const auto& entry : known) identity.class_names.push_back(entry.first);
  return read_lazily(std::move(files), shape).identified_as(std::move(identity));
}

}  // namespace

DataSplits load_image_folder(const fs::path& folder, std::int64_t channels,
                             std::vector<std::int64_t> size) {
  const PicturesByClass train = list_split(folder, {"train"});
  const PicturesByClass test = list_split(folder, {"test", "val", "valid", "validation"});
  if (size.empty()) {
    const formats::Picture first = formats::read_picture(train.begin()->second[0], channels);
    size = {first.height, first.width};
  }
  const std::vector<std::int64_t> shape{channels, size.front(), size.back()};
  return {read_split(train, train, folder, shape), read_split(test, train, folder, shape),
          std::ssize(train)};
}

}  // namespace dtrain
