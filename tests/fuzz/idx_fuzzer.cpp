#include "tests/fuzz/fuzzing.h"

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  using namespace dtrain;
  return test::accept_or_refuse(data, size, [](std::string_view content) {
    const formats::Array array =
        formats::parse_idx_header(content.substr(0, formats::kLongestIdxHeader), "idx");
    formats::check_ends_with(array, content.size(), "idx");
    test::require_within(array, content);
  });
}
