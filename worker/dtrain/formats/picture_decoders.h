#pragma once

#include "dtrain/formats/image.h"

// Each decoder gives four bytes a pixel, of which the first three are red, green and blue.
namespace dtrain::formats {

inline constexpr std::int64_t kDecodedChannels = 4;

[[noreturn]] void refuse_damaged(const fs::path& file, std::string_view reason);

/// A black picture. Refuses a size that no real one has.
Picture blank_picture(std::int64_t height, std::int64_t width, const fs::path& file);

Picture decode_bmp(std::string_view content, const fs::path& file);
Picture decode_tiff(const fs::path& file);

}  // namespace dtrain::formats
