#include "dtrain/data/parts.h"

#include <algorithm>

#include "dtrain/config/scalar.h"
#include "dtrain/formats/array.h"
#include "dtrain/text.h"

namespace dtrain::detail {

std::string validation_part(const DataConfig& config) {
  return config::parse_number(config.validation) ? "" : to_lower(config.validation);
}

std::vector<std::string> test_part_names(const DataConfig& config) {
  std::vector<std::string> names{"test", "val", "valid", "validation"};
  std::erase(names, fs::path(validation_part(config)).stem());
  return names;
}

std::vector<fs::path> visible_entries(const fs::path& folder) {
  std::vector<fs::path> entries = list_directory(folder);
  std::erase_if(entries, [](const fs::path& entry) {
    const std::string name = to_lower(entry.filename().native());
    return name.starts_with('.') || name == "__macosx" || name == "thumbs.db" ||
           name == "desktop.ini";
  });
  std::ranges::sort(entries);
  return entries;
}

PartPaths find_part_files(const DataConfig& config, const std::vector<std::string>& suffixes,
                          std::vector<std::string>& warnings) {
  std::error_code ignored;
  const bool is_folder = fs::is_directory(config.path, ignored);
  std::vector<fs::path> unused;
  for (const std::string& suffix : suffixes) {
    for (const fs::path& file :
         visible_entries(is_folder ? config.path : config.path.parent_path())) {
      if (to_lower(file.extension().native()) == suffix && file != config.path)
        unused.push_back(file);
    }
  }
  const auto take = [&](const std::vector<std::string>& names) -> std::optional<fs::path> {
    for (const std::string& name : names) {
      const auto found = std::ranges::find_if(unused, [&](const fs::path& file) {
        return to_lower(file.stem().native()) == name || to_lower(file.filename().native()) == name;
      });
      if (found == unused.end()) continue;
      fs::path file = *found;
      unused.erase(found);
      return file;
    }
    return std::nullopt;
  };
  PartPaths paths{.train = config.path, .validation = take({validation_part(config)})};
  if (!is_folder) return paths;

  paths.test = take(test_part_names(config));
  std::optional<fs::path> train = take({"train"});
  if (!train && unused.size() == 1) train = std::exchange(unused, {})[0];
  if (!train) {
    formats::refuse(
        config.path,
        strf("has no train{}; add it, or set data.path to the one file to use", suffixes[0]));
  }
  paths.train = *train;
  if (!unused.empty()) {
    warnings.push_back(strf("skipped {} of no part, such as {}",
                            count_of(std::ssize(unused), "file"), shown_path(unused[0])));
  }
  return paths;
}

}  // namespace dtrain::detail
