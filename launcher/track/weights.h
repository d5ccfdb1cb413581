#pragma once

#include <map>
#include <string>
#include <vector>

#include "dtrain/json.h"
#include "runtime/checkpoint/reader.h"

namespace dtrain::launch {

/// The modules of a checkpoint, whole and under the names that `load_state_dict` takes. With
/// several modules, each name begins with its module's. It holds at most one tensor in memory. Its
/// methods throw std::runtime_error.
class Weights {
 public:
  /// `only` names the one module to take, if it is not empty.
  explicit Weights(const fs::path& checkpoint, const std::string& only = "");

  bool is_empty() const { return modules_.empty(); }

  void write(const fs::path& file);

  /// Makes a folder for `from_pretrained` if the model is of that kind and `path` does not end in
  /// .safetensors. It replaces nothing. Returns the files.
  std::vector<fs::path> write_for_user(const fs::path& path);

 private:
  using Names = std::map<std::string, std::string>;  // the stored tensor behind each weight

  void add_rank(const Json& entries, const std::string& only);
  void write(const fs::path& file, const Names& weights);

  runtime::CheckpointReader reader_;
  std::map<std::string, Names> modules_;
  std::map<std::string, std::string> pretrained_;  // the text of capture/pretrained.py, by module
};

}  // namespace dtrain::launch
