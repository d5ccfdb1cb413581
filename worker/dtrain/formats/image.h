#pragma once

#include <cstdint>
#include <vector>

#include "dtrain/config/config.h"

namespace dtrain::formats {

struct Picture {
  std::int64_t height = 0;
  std::int64_t width = 0;
  std::vector<std::uint8_t> pixels;  ///< [height, width, channels].
};

/// By its suffix alone.
bool names_a_picture(const fs::path& file, PictureKinds kinds = PictureKinds::kAll);

/// Reads a PNG, JPEG, WebP, BMP or TIFF, whatever its name says, as 1 or 3 `channels`. Transparency
/// is dropped. Throws InputError naming the file.
Picture read_picture(const fs::path& file, std::int64_t channels);

}  // namespace dtrain::formats
