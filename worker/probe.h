#pragma once

namespace dtrain {

/// One rank of `dtrain doctor`: says what LibTorch offers here, and tries an all-reduce.
int probe();

}  // namespace dtrain
