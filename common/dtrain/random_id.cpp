#include "dtrain/random_id.h"

#include <random>

#include "dtrain/text.h"

namespace dtrain {

std::string random_id() {
  std::random_device random;
  return strf("{:08x}{:08x}", random(), random());
}

bool equal_in_constant_time(std::string_view first, std::string_view second) {
  if (first.size() != second.size()) return false;
  volatile int difference = 0;
  for (std::size_t i = 0; i < first.size(); ++i) difference = difference | (first[i] ^ second[i]);
  return difference == 0;
}

}  // namespace dtrain
