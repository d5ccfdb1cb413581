#pragma once

#include <map>
#include <memory>
#include <optional>

#include "launcher/supervisor/messages.h"

namespace dtrain::launch {

/// Reads what processes use of the GPUs, through NVML where the driver has installed that. It is
/// loaded only when first asked for, and called on a thread, since a sick driver never answers.
class GpuMonitor {
 public:
  GpuMonitor();

  /// Begins a reading, unless one is under way.
  void refresh();
  bool is_reading() const;

  /// By the latest reading, of the process and its descendants. Nothing if they hold no memory.
  std::optional<GpuUse> use_of(int pid) const;

 private:
  struct Shared;

  std::shared_ptr<Shared> shared_;
};

}  // namespace dtrain::launch
