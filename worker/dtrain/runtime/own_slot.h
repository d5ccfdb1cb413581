#pragma once

#include "runtime/progress.h"

namespace dtrain::detail {

/// The memory that this rank shares with its agent, or a stand-in where there is none.
ProgressSlot& own_slot();

}  // namespace dtrain::detail
