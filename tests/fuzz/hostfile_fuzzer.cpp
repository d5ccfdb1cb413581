#include "launcher/plan/hosts.h"
#include "tests/fuzz/fuzzing.h"

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  using namespace dtrain;
  return test::accept_or_refuse(data, size, [](std::string_view content) {
    // ssh would take such a name for an option.
    for (const launch::Host& host : launch::parse_hostfile(content, "hosts"))
      test::require(!host.name.empty() && !host.destination().starts_with("-"));
  });
}
