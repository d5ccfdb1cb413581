// BMP has no library of its own, as the other formats do.
#include <algorithm>
#include <array>
#include <bit>

#include "dtrain/formats/picture_decoders.h"
#include "dtrain/text.h"

namespace dtrain::formats {
namespace {

class BmpDecoder {
 public:
  BmpDecoder(std::string_view content, const fs::path& file) : content_(content), file_(file) {}

  Picture decode() {
    enum Compression { kNone, kRuns8, kRuns4, kMasks };
    constexpr std::int64_t kFileHeaderBytes = 14;
    const std::int64_t header_bytes = number(kFileHeaderBytes, 4);
    const bool is_old = header_bytes == 12;  // from OS/2
    const std::int64_t width = static_cast<std::int32_t>(number(18, is_old ? 2 : 4));
    const std::int64_t height = static_cast<std::int32_t>(is_old ? number(20, 2) : number(22, 4));
    const std::uint32_t compression = is_old ? 0 : number(30, 4);
    bits_ = static_cast<int>(number(is_old ? 24 : 28, 2));
    palette_ = kFileHeaderBytes + header_bytes;
    palette_step_ = is_old ? 3 : 4;
    is_top_down_ = height < 0;
    if (compression > kMasks || (bits_ != 24 && (bits_ > 32 || !std::has_single_bit(0U + bits_))))
      refuse_damaged(file_, strf("it has {} bits and the compression {}", bits_, compression));
    if (bits_ == 16) masks_ = {0x7C00, 0x3E0, 0x1F};
    if (compression == kMasks) masks_ = {number(54, 4), number(58, 4), number(62, 4)};

    const bool has_runs = compression == kRuns8 || compression == kRuns4;
    // Two bytes are a run of at most 255 pixels, so a small file cannot claim much memory.
    if (std::abs(height) >
        std::ssize(content_) * (has_runs ? 128 : 8) / std::max<std::int64_t>(width, 1))
      refuse_damaged(file_, "it is cut short");
    picture_ = blank_picture(std::abs(height), width, file_);
    has_runs ? read_runs(number(10, 4)) : read_rows(number(10, 4));
    return std::move(picture_);
  }

 private:
  std::uint32_t number(std::int64_t at, int bytes) const {
    if (at + bytes > std::ssize(content_)) refuse_damaged(file_, "it is cut short");
    std::uint32_t value = 0;
    while (bytes-- > 0) value = (value << 8) | static_cast<std::uint8_t>(content_[at + bytes]);
    return value;
  }

  std::uint32_t value_in_row(std::int64_t row, std::int64_t x) const {
    const std::int64_t bit = x * bits_;
    if (bits_ >= 8) return number(row + (bit / 8), bits_ / 8);
    return (number(row + (bit / 8), 1) >> (8 - bits_ - (bit % 8))) & ((1U << bits_) - 1);
  }

  void paint(std::int64_t y, std::int64_t x, std::uint32_t value) {
    if (y >= picture_.height || x >= picture_.width) return;
    if (bits_ <= 8) value = number(palette_ + (value * palette_step_), 3);
    const std::int64_t row = is_top_down_ ? y : picture_.height - 1 - y;
    std::uint8_t* out = &picture_.pixels[((row * picture_.width) + x) * kDecodedChannels];
    for (const std::uint64_t mask : masks_) *out++ = (value & mask) * 255 / std::max(mask, 1UL);
  }

  void read_rows(std::int64_t start) {
    const std::int64_t row_bytes = ((picture_.width * bits_) + 31) / 32 * 4;
    for (std::int64_t y = 0; y < picture_.height; ++y) {
      for (std::int64_t x = 0; x < picture_.width; ++x)
        paint(y, x, value_in_row(start + (y * row_bytes), x));
    }
  }

  void read_runs(std::int64_t at) {
    enum Escape { kEndOfRow, kEndOfPicture, kMove };
    for (std::int64_t y = 0, x = 0; y < picture_.height;) {
      const std::int64_t repeats = number(at++, 1);
      const std::int64_t code = number(at++, 1);
      for (std::int64_t i = 0; i < repeats; ++i)
        paint(y, x++, value_in_row(at - 1, bits_ == 4 ? i % 2 : 0));
      if (repeats > 0) continue;
      if (code == kEndOfPicture) return;
      if (code == kEndOfRow) {
        x = 0;
        ++y;
      } else if (code == kMove) {
        x += number(at++, 1);
        y += number(at++, 1);
      } else {
        for (std::int64_t i = 0; i < code; ++i) paint(y, x++, value_in_row(at, i));
        at += ((code * bits_) + 15) / 16 * 2;
      }
    }
  }

  std::string_view content_;
  const fs::path& file_;
  int bits_ = 0;
  std::int64_t palette_ = 0;
  std::int64_t palette_step_ = 0;
  bool is_top_down_ = false;
  std::array<std::uint32_t, 3> masks_{0xFF0000, 0xFF00, 0xFF};
  Picture picture_;
};

}  // namespace

Picture decode_bmp(std::string_view content, const fs::path& file) {
  return BmpDecoder(content, file).decode();
}

}  // namespace dtrain::formats
