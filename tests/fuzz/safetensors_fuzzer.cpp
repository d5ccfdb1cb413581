#include "dtrain/formats/safetensors_header.h"
#include "tests/fuzz/fuzzing.h"

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  using namespace dtrain;
  return test::accept_or_refuse(data, size, [](std::string_view content) {
    for (const auto& entry : formats::parse_safetensors(content, "safetensors").arrays)
      test::require_within(entry.second, content);
  });
}
