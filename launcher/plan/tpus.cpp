#include "launcher/plan/tpus.h"

#include <algorithm>
#include <array>

#include "dtrain/error.h"
#include "dtrain/files.h"
#include "dtrain/text.h"

namespace dtrain::launch {
namespace {

bool is_tpu(const fs::path& device) {
  constexpr std::string_view kGoogle = "0x1ae0";
  // Google's disks and network cards have the same vendor.
  constexpr std::array<std::string_view, 7> kModels{"0x0027", "0x0056", "0x005e", "0x0062",
                                                    "0x0063", "0x006f", "0x0076"};
  return trim(try_read_file(device / "vendor").value_or("")) == kGoogle &&
         std::ranges::count(kModels, trim(try_read_file(device / "device").value_or(""))) > 0;
}

}  // namespace

int count_tpu_processes(const Environment& environment) {
  static const std::int64_t kChips =
      std::ranges::count_if(list_directory("/sys/bus/pci/devices"), is_tpu);
  const std::string bounds = value_of(environment, "TPU_PROCESS_BOUNDS");
  if (kChips == 0 || bounds.empty()) return static_cast<int>(kChips);
  std::int64_t room = 1;
  for (const std::string& extent : split(bounds, ',')) {
    const std::int64_t count = to_integer(trim(extent)).value_or(0);
    if (count < 1) {
      throw InputError(strf("TPU_PROCESS_BOUNDS is {}; give three counts, as in 2,2,1, or unset it",
                            in_quotes(bounds)));
    }
    room = std::min(room * std::min(count, kChips), kChips);
  }
  return static_cast<int>(room);
}

}  // namespace dtrain::launch
