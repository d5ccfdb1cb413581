#pragma once

#include <optional>
#include <span>
#include <string_view>

#include "dtrain/formats/array.h"

namespace dtrain::runtime {

/// Whether `bytes`, taken as elements of that type, hold neither an infinity nor a NaN.
bool is_finite(formats::Element element, std::string_view bytes);

/// Copies `from`, and checks it as elements of the type `checked`, if that is given. Returns false
/// for an infinity or a NaN. `to` must be aligned as that type is.
bool copy_if_finite(std::string_view from, std::span<char> to,
                    std::optional<formats::Element> checked);

}  // namespace dtrain::runtime
