#pragma once

#include <string>
#include <string_view>

namespace dtrain {

/// 16 hexadecimal digits that cannot be guessed.
std::string random_id();

/// For secrets: it takes the same time wherever the first difference is.
bool equal_in_constant_time(std::string_view first, std::string_view second);

}  // namespace dtrain
