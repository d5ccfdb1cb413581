#pragma once

#include <optional>

#include "dtrain/config/config.h"
#include "dtrain/distributed/group.h"
#include "dtrain/run_directory.h"

namespace dtrain::detail {

/// Where a TorchScript model's code comes from. A run keeps a copy of `model.path`, so that it can
/// be resumed after that file has gone.
class TorchScriptSource {
 public:
  /// A collective, if the model is of that kind.
  TorchScriptSource(const ModelConfig& model, const RunDirectory& run, const Group& group);

  /// It can be read on this rank for as long as this object lives.
  fs::path path() const { return from_copy_ ? fs::path(from_copy_->path()) : original_; }

  /// For rank 0 to call. A failure is a warning.
  void keep_a_copy() const;

 private:
  fs::path original_;
  fs::path copy_;
  std::optional<MemoryFile> from_copy_;
};

}  // namespace dtrain::detail
