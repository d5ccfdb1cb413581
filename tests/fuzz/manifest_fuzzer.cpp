#include "runtime/checkpoint/manifest.h"
#include "tests/fuzz/fuzzing.h"

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  using namespace dtrain;
  return test::accept_or_refuse(data, size, [](std::string_view body) {
    try {
      // With the right checksum, so that the fuzzer gets past it.
      const runtime::Manifest manifest = runtime::parse_manifest(runtime::with_checksum(body));
      for (const auto& [group, placements] : manifest.groups) {
        for (const auto& [file, region] : placements) {
          if (!manifest.files.contains(file) || !runtime::is_valid(group.type, region))
            std::abort();
        }
      }
    } catch (const runtime::DamagedCheckpoint& damage) {
      throw InputError(damage.what());
    }
  });
}
