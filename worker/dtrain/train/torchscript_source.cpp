#include "dtrain/train/torchscript_source.h"

#include "dtrain/log/logger.h"

namespace dtrain::detail {

TorchScriptSource::TorchScriptSource(const ModelConfig& model, const RunDirectory& run,
                                     const Group& group)
    : original_(model.path), copy_(run.torchscript()) {
  std::error_code ignored;
  if (model.name != ModelName::kTorchScript ||
      group.all_reduce(fs::exists(original_, ignored) ? 0 : 1) == 0)
    return;
  // The other nodes may not see the run directory.
  const std::string bytes =
      group.broadcast(group.rank() == 0 ? try_read_file(copy_).value_or("") : "");
  if (!bytes.empty()) from_copy_.emplace("dtrain-torchscript", bytes);
}

void TorchScriptSource::keep_a_copy() const {
  if (original_.empty() || from_copy_) return;
  try {
    const MappedFile original(original_);
    if (is_present(copy_) && MappedFile(copy_).bytes() == original.bytes()) return;
    fs::create_directories(copy_.parent_path());
    replace_file(copy_, original.bytes(), Durability::kPowerLoss);
  } catch (const std::system_error& error) {
    log_warning(error.what(), "; a resume will need ", shown_path(original_));
  }
}

}  // namespace dtrain::detail
