#pragma once

#include <string_view>

#include "dtrain/formats/array.h"

namespace dtrain::runtime {

/// Whether `bytes`, taken as elements of that type, hold neither an infinity nor a NaN.
bool is_finite(formats::Element element, std::string_view bytes);

}  // namespace dtrain::runtime
