#pragma once

#include <string>
#include <string_view>

namespace dtrain {

/// A text file as UTF-8 with LF line ends and no byte-order mark, from UTF-8, or from UTF-16
/// with such a mark.
std::string plain_text(std::string_view bytes);

}  // namespace dtrain
