#include "dtrain/formats/image.h"

#include <png.h>
#include <turbojpeg.h>

#include <memory>

#include "dtrain/error.h"
#include "dtrain/formats/array.h"
#include "dtrain/text.h"

namespace dtrain::formats {
namespace {

// Both decoders give four bytes a pixel, of which the first three are red, green and blue.
constexpr std::size_t kDecodedChannels = 4;

[[noreturn]] void refuse_damaged(const fs::path& file, std::string_view reason) {
  refuse(file, strf("is damaged ({}); replace or remove it", printable(reason)));
}

Picture blank(std::int64_t height, std::int64_t width, const fs::path& file) {
  constexpr std::int64_t kMostPixels = 1 << 28;
  if (height < 1 || width < 1 || height * width > kMostPixels)
    refuse_damaged(file, strf("it claims {} x {} pixels", width, height));
  return {height, width, std::vector<std::uint8_t>(height * width * kDecodedChannels)};
}

Picture decode_png(std::string_view content, const fs::path& file) {
  png_image image{.version = PNG_IMAGE_VERSION};
  const std::unique_ptr<png_image, void (*)(png_imagep)> owner(&image, png_image_free);
  if (png_image_begin_read_from_memory(&image, content.data(), content.size()) == 0)
    refuse_damaged(file, image.message);
  image.format = PNG_FORMAT_RGBA;
  image.flags |= PNG_IMAGE_FLAG_16BIT_sRGB;  // or 16-bit values would be bent by a gamma curve
  Picture picture = blank(image.height, image.width, file);
  if (png_image_finish_read(&image, nullptr, picture.pixels.data(), 0, nullptr) == 0)
    refuse_damaged(file, image.message);
  return picture;
}

Picture decode_jpeg(std::string_view content, const fs::path& file) {
  const std::unique_ptr<void, int (*)(tjhandle)> decoder(tjInitDecompress(), tjDestroy);
  // Cameras write many harmless oddities, which are warnings. So is a file that is cut short.
  const auto check = [&](int status) {
    const std::string message = status == 0 ? "" : tjGetErrorStr2(decoder.get());
    if (status != 0 && (tjGetErrorCode(decoder.get()) == TJERR_FATAL ||
                        contains(to_lower(message), "premature end")))
      refuse_damaged(file, message);
  };
  const auto* const bytes = reinterpret_cast<const unsigned char*>(content.data());
  int width = 0;
  int height = 0;
  int subsampling = 0;
  int colours = 0;
  check(tjDecompressHeader3(decoder.get(), bytes, content.size(), &width, &height, &subsampling,
                            &colours));
  Picture picture = blank(height, width, file);
  const bool is_ink = colours == TJCS_CMYK || colours == TJCS_YCCK;
  check(tjDecompress2(decoder.get(), bytes, content.size(), picture.pixels.data(), width, 0, height,
                      is_ink ? TJPF_CMYK : TJPF_RGBX, 0));
  // A JPEG stores the inks inverted.
  for (std::size_t i = 0; is_ink && i < picture.pixels.size(); ++i)
    picture.pixels[i] = static_cast<std::uint8_t>(picture.pixels[i] * picture.pixels[i | 3] / 255);
  return picture;
}

void keep_channels(Picture& picture, std::int64_t channels) {
  auto kept = picture.pixels.begin();
  for (auto pixel = kept; pixel != picture.pixels.end(); pixel += kDecodedChannels) {
    if (channels == 1) {  // ITU-R 601
      *kept++ = static_cast<std::uint8_t>(
          ((299 * pixel[0]) + (587 * pixel[1]) + (114 * pixel[2]) + 500) / 1000);
    } else {
      for (int colour = 0; colour < 3; ++colour) *kept++ = pixel[colour];
    }
  }
  picture.pixels.erase(kept, picture.pixels.end());
}

}  // namespace

Picture read_picture(const fs::path& file, std::int64_t channels) {
  std::string content;
  try {
    content = read_file(file);
  } catch (const std::system_error& error) {
    throw InputError(error.what());
  }
  const bool is_png = content.starts_with("\x89PNG");
  if (!is_png && !content.starts_with("\xFF\xD8"))
    refuse_damaged(file, "it is neither a PNG nor a JPEG");
  Picture picture = is_png ? decode_png(content, file) : decode_jpeg(content, file);
  keep_channels(picture, channels);
  return picture;
}

}  // namespace dtrain::formats
