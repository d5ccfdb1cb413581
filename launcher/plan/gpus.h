#pragma once

#include <string>
#include <vector>

#include "runtime/rank/environment.h"

namespace dtrain::launch {

struct VisibleGpus {
  std::vector<std::string> pci_addresses;  ///< By the number that a rank knows each by.
  std::string problem;                     ///< Why the driver could not be asked.

  int count() const { return static_cast<int>(pci_addresses.size()); }
};

/// Whether each rank sees all of CUDA_VISIBLE_DEVICES, or is given one entry of it.
enum class DeviceList { kShared, kOneEntryEach };

/// The NVIDIA GPUs, or else the AMD ones, that a process with this environment can use. NVIDIA's
/// driver is asked in a child process, which can take seconds and leaves nothing in this one.
VisibleGpus find_gpus(const Environment& environment, DeviceList list = DeviceList::kShared);

/// A guess that asks no driver and so costs nothing. It errs towards yes.
bool may_have_gpus(const Environment& environment);

}  // namespace dtrain::launch
