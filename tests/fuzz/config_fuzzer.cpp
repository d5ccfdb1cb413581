#include "dtrain/config/load.h"
#include "tests/fuzz/fuzzing.h"

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  using namespace dtrain;
  return test::accept_or_refuse(data, size, [](std::string_view content) {
    const std::string saved = to_yaml(load_config(MemoryFile("config", content).path()));
    // The worker reads what the launcher has saved, so that must load again.
    try {
      load_config(MemoryFile("saved", saved).path());
    } catch (const InputError&) {
      test::require(false);
    }
  });
}
