#include "dtrain/formats/picture_decoders.h"
#include "tests/fuzz/fuzzing.h"

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  using namespace dtrain;
  return test::accept_or_refuse(data, size, [](std::string_view content) {
    const formats::Picture picture = formats::decode_bmp(content, "bmp");
    test::require(std::ssize(picture.pixels) ==
                  picture.height * picture.width * formats::kDecodedChannels);
  });
}
