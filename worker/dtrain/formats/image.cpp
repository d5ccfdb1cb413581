#include "dtrain/formats/image.h"

#include <png.h>
#include <turbojpeg.h>
#include <webp/demux.h>

#include <algorithm>
#include <array>
#include <memory>

#include "dtrain/error.h"
#include "dtrain/formats/array.h"
#include "dtrain/formats/picture_decoders.h"
#include "dtrain/text.h"

namespace dtrain::formats {
namespace {

// libpng's simplified interface would apply the file's gamma, which Pillow leaves alone.
class PngDecoder {
 public:
  PngDecoder(std::string_view content, const fs::path& file) : unread_(content), file_(file) {}
  ~PngDecoder() { png_destroy_read_struct(&png_, &info_, nullptr); }
  PngDecoder(const PngDecoder&) = delete;
  PngDecoder& operator=(const PngDecoder&) = delete;

  Picture decode() {
    png_set_read_fn(png_, this, read);
    png_read_info(png_, info_);
    png_set_expand(png_);
    png_set_strip_16(png_);
    png_set_gray_to_rgb(png_);
    png_set_filler(png_, 0, PNG_FILLER_AFTER);
    Picture picture =
        blank_picture(png_get_image_height(png_, info_), png_get_image_width(png_, info_), file_);
    std::vector<png_bytep> rows(picture.height);
    for (std::int64_t row = 0; row < picture.height; ++row)
      rows[row] = &picture.pixels[row * picture.width * kDecodedChannels];
    png_read_image(png_, rows.data());
    return picture;
  }

 private:
  static void read(png_structp png, png_bytep into, std::size_t bytes) {
    std::string_view& unread = static_cast<PngDecoder*>(png_get_io_ptr(png))->unread_;
    if (unread.size() < bytes) png_error(png, "it is cut short");
    unread.remove_prefix(unread.copy(reinterpret_cast<char*>(into), bytes));
  }

  static void fail(png_structp png, png_const_charp reason) {
    refuse_damaged(static_cast<PngDecoder*>(png_get_error_ptr(png))->file_, reason);
  }

  std::string_view unread_;
  const fs::path& file_;
  png_structp png_ = png_create_read_struct(PNG_LIBPNG_VER_STRING, this, fail,
                                            [](png_structp, png_const_charp) {});
  png_infop info_ = png_create_info_struct(png_);
};

Picture decode_jpeg(std::string_view content, const fs::path& file) {
  const std::unique_ptr<void, void (*)(tjhandle)> owner(tj3Init(TJINIT_DECOMPRESS), tj3Destroy);
  void* const decoder = owner.get();
  // Cameras write many harmless oddities, which are warnings. So is a file that is cut short.
  const auto check = [&](int status) {
    const std::string message = status == 0 ? "" : tj3GetErrorStr(decoder);
    if (status != 0 &&
        (tj3GetErrorCode(decoder) == TJERR_FATAL || contains(to_lower(message), "premature end")))
      refuse_damaged(file, message);
  };
  const auto* const bytes = reinterpret_cast<const unsigned char*>(content.data());
  check(tj3DecompressHeader(decoder, bytes, content.size()));
  Picture picture =
      blank_picture(tj3Get(decoder, TJPARAM_JPEGHEIGHT), tj3Get(decoder, TJPARAM_JPEGWIDTH), file);
  const int colours = tj3Get(decoder, TJPARAM_COLORSPACE);
  const bool is_ink = colours == TJCS_CMYK || colours == TJCS_YCCK;
  std::vector<std::uint8_t>& pixels = picture.pixels;
  check(tj3Decompress8(decoder, bytes, content.size(), pixels.data(), 0,
                       is_ink ? TJPF_CMYK : TJPF_RGBX));
  // A JPEG stores the inks inverted.
  for (std::size_t i = 0; is_ink && i < pixels.size(); ++i)
    pixels[i] = static_cast<std::uint8_t>(((pixels[i] * pixels[i | 3]) + 127) / 255);
  return picture;
}

// The decoder of animations also takes still pictures.
Picture decode_webp(std::string_view content, const fs::path& file) {
  const WebPData data{reinterpret_cast<const std::uint8_t*>(content.data()), content.size()};
  const std::unique_ptr<WebPAnimDecoder, void (*)(WebPAnimDecoder*)> decoder(
      WebPAnimDecoderNew(&data, nullptr), WebPAnimDecoderDelete);
  WebPAnimInfo info{};
  std::uint8_t* frame = nullptr;
  int time = 0;
  if (!decoder || WebPAnimDecoderGetInfo(decoder.get(), &info) == 0 ||
      WebPAnimDecoderGetNext(decoder.get(), &frame, &time) == 0)
    refuse_damaged(file, "its WebP data does not unpack");
  Picture picture = blank_picture(info.canvas_height, info.canvas_width, file);
  std::copy_n(frame, picture.pixels.size(), picture.pixels.begin());
  return picture;
}

Picture decode_picture(std::string_view content, const fs::path& file) {
  if (content.starts_with("\x89PNG")) return PngDecoder(content, file).decode();
  if (content.starts_with("\xFF\xD8")) return decode_jpeg(content, file);
  if (content.starts_with("RIFF")) return decode_webp(content, file);
  if (content.starts_with("BM")) return decode_bmp(content, file);
  if (content.starts_with("II") || content.starts_with("MM")) return decode_tiff(file);
  refuse_damaged(file, "it is no PNG, JPEG, WebP, BMP or TIFF");
}

void keep_channels(Picture& picture, std::int64_t channels) {
  auto kept = picture.pixels.begin();
  for (auto pixel = kept; pixel != picture.pixels.end(); pixel += kDecodedChannels) {
    if (channels == 1) {  // ITU-R 601, rounded as in Pillow
      *kept++ = static_cast<std::uint8_t>(
          ((19595 * pixel[0]) + (38470 * pixel[1]) + (7471 * pixel[2]) + 0x8000) >> 16);
    } else {
      for (int colour = 0; colour < 3; ++colour) *kept++ = pixel[colour];
    }
  }
  picture.pixels.erase(kept, picture.pixels.end());
}

}  // namespace

void refuse_damaged(const fs::path& file, std::string_view reason) {
  refuse(file, strf("is damaged ({}); replace or remove it", printable(reason)));
}

Picture blank_picture(std::int64_t height, std::int64_t width, const fs::path& file) {
  constexpr std::int64_t kMostPixels = 1 << 28;
  if (height < 1 || width < 1 || height > kMostPixels / width)
    refuse_damaged(file, strf("it claims {} x {} pixels", width, height));
  return {height, width, std::vector<std::uint8_t>(height * width * kDecodedChannels)};
}

bool names_a_picture(const fs::path& file, PictureKinds kinds) {
  constexpr std::array kFirst{".png", ".jpg", ".jpeg"};
  constexpr std::array kFurther{".jpe", ".jfif", ".webp", ".bmp", ".tif", ".tiff"};
  const std::string suffix = to_lower(file.extension().native());
  return std::ranges::count(kFirst, suffix) > 0 ||
         (kinds == PictureKinds::kAll && std::ranges::count(kFurther, suffix) > 0);
}

Picture read_picture(const fs::path& file, std::int64_t channels) try {
  Picture picture = decode_picture(read_file(file), file);
  keep_channels(picture, channels);
  return picture;
} catch (const std::system_error& error) {
  throw InputError(error.what());
}

}  // namespace dtrain::formats
