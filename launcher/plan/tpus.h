#pragma once

#include "runtime/rank/environment.h"

namespace dtrain::launch {

/// How many processes torch_xla would start here: one for each TPU chip on the PCI bus, but no more
/// than TPU_PROCESS_BOUNDS has room for. Throws InputError.
int count_tpu_processes(const Environment& environment);

}  // namespace dtrain::launch
