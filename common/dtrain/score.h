#pragma once

#include <string>

namespace dtrain {

/// How good the weights of a checkpoint are.
struct Score {
  std::string name;
  double value = 0;
  bool lower_is_better = false;
};

}  // namespace dtrain
