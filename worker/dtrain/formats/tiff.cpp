#include <tiffio.h>

#include <algorithm>
#include <array>
#include <cstdio>
#include <memory>

#include "dtrain/formats/array.h"
#include "dtrain/formats/picture_decoders.h"
#include "dtrain/text.h"

namespace dtrain::formats {
namespace {

int keep_tiff_message(TIFF* /*file*/, void* kept, const char* /*part*/, const char* pattern,
                      va_list values) {
  std::array<char, 256> message{};
  std::vsnprintf(message.data(), message.size(), pattern, values);
  if (kept != nullptr) *static_cast<std::string*>(kept) = message.data();
  return 1;
}

/// libtiff darkens colours by their transparency, unless the file says that this is done. Returns
/// whether it really is.
bool keep_colours_as_stored(TIFF* tiff) {
  std::uint16_t count = 0;
  std::uint16_t* stored = nullptr;
  if (TIFFGetField(tiff, TIFFTAG_EXTRASAMPLES, &count, &stored) == 0 || count == 0) return false;
  std::vector<std::uint16_t> kinds(stored, stored + count);
  const bool is_darkened =
      std::exchange(kinds[0], EXTRASAMPLE_ASSOCALPHA) == EXTRASAMPLE_ASSOCALPHA;
  TIFFSetField(tiff, TIFFTAG_EXTRASAMPLES, count, kinds.data());
  return is_darkened;
}

/// libtiff can mirror a picture, but not turn it.
Picture upright(const std::vector<std::uint32_t>& stored, Picture picture, int orientation,
                bool is_darkened) {
  const std::int64_t height = picture.height;
  const std::int64_t width = picture.width;
  const bool swaps = orientation >= ORIENTATION_LEFTTOP;
  const bool mirrors_x = orientation % 4 >= 2;
  const bool mirrors_y = orientation % 4 == 3 || orientation % 4 == 0;
  if (swaps) std::swap(picture.height, picture.width);
  auto out = picture.pixels.begin();
  for (std::int64_t i = 0; i < height * width; ++i, out += kDecodedChannels) {
    std::int64_t y = mirrors_y ? picture.height - 1 - (i / picture.width) : i / picture.width;
    std::int64_t x = mirrors_x ? picture.width - 1 - (i % picture.width) : i % picture.width;
    if (swaps) std::swap(x, y);
    const std::uint32_t pixel = stored[(y * width) + x];
    const std::uint32_t opacity = is_darkened ? std::max(TIFFGetA(pixel), 1U) : 255;
    for (int colour = 0; colour < 3; ++colour)
      out[colour] = std::min(((pixel >> (8 * colour)) & 0xFF) * 255 / opacity, 255U);
  }
  return picture;
}

}  // namespace

Picture decode_tiff(const fs::path& file) {
  std::string problem;
  const std::unique_ptr<TIFFOpenOptions, void (*)(TIFFOpenOptions*)> options(TIFFOpenOptionsAlloc(),
                                                                             TIFFOpenOptionsFree);
  TIFFOpenOptionsSetErrorHandlerExtR(options.get(), keep_tiff_message, &problem);
  TIFFOpenOptionsSetWarningHandlerExtR(options.get(), keep_tiff_message, nullptr);
  const std::unique_ptr<TIFF, void (*)(TIFF*)> tiff(TIFFOpenExt(file.c_str(), "r", options.get()),
                                                    TIFFClose);
  if (!tiff) refuse_damaged(file, problem);
  const bool is_darkened = keep_colours_as_stored(tiff.get());

  std::array<char, 1024> unsupported{};
  TIFFRGBAImage image{};
  if (TIFFRGBAImageBegin(&image, tiff.get(), /*stop=*/1, unsupported.data()) == 0) {
    refuse(file, strf("is a kind of TIFF that cannot be read ({}); save it with 8 or 16 bits, or "
                      "use the format npy",
                      printable(unsupported.data())));
  }
  const std::unique_ptr<TIFFRGBAImage, void (*)(TIFFRGBAImage*)> owner(&image, TIFFRGBAImageEnd);
  Picture picture = blank_picture(image.height, image.width, file);
  std::vector<std::uint32_t> stored(picture.height * picture.width);
  image.req_orientation = image.orientation;
  if (TIFFRGBAImageGet(&image, stored.data(), image.width, image.height) == 0)
    refuse_damaged(file, problem);
  return upright(stored, std::move(picture), image.orientation, is_darkened);
}

}  // namespace dtrain::formats
