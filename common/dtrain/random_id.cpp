#include "dtrain/random_id.h"

#include <unistd.h>

#include "dtrain/files.h"
#include "dtrain/text.h"

namespace dtrain {

std::string random_id() {
  std::uint64_t bits = 0;
  if (::getentropy(&bits, sizeof bits) != 0) throw_errno("cannot get random numbers");
  return strf("{:016x}", bits);
}

bool equal_in_constant_time(std::string_view first, std::string_view second) {
  if (first.size() != second.size()) return false;
  volatile int difference = 0;
  for (std::size_t i = 0; i < first.size(); ++i) difference = difference | (first[i] ^ second[i]);
  return difference == 0;
}

}  // namespace dtrain
