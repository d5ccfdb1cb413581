#include "runtime/checkpoint/file_name.h"

#include <algorithm>

#include "dtrain/text.h"
#include "runtime/ipc/digest.h"

namespace dtrain::runtime {
namespace {

constexpr std::string_view kRankPrefix = "rank-";
constexpr std::string_view kFrozenPrefix = "frozen-";

bool is_hexadecimal(std::string_view text) {
  return text.find_first_not_of("0123456789abcdef") == std::string_view::npos;
}

}  // namespace

std::optional<FileName> FileName::parse(const std::string& name) {
  const std::vector<std::string> words = split(name, '.');
  if (words.size() < 2 || !words[0].starts_with(kRankPrefix)) return std::nullopt;
  FileName parsed{static_cast<int>(to_integer(words[0].substr(kRankPrefix.size())).value_or(-1))};
  for (std::size_t at = 1; at + 1 < words.size(); ++at) {
    if (words[at].starts_with(kFrozenPrefix)) {
      parsed.frozen = words[at].substr(kFrozenPrefix.size());
    } else {
      parsed.suffix = words[at];
    }
  }
  const bool is_ours =
      parsed.rank >= 0 && is_hexadecimal(parsed.frozen + parsed.suffix) && parsed.text() == name;
  return is_ours ? std::optional(parsed) : std::nullopt;
}

std::string FileName::text() const {
  std::string name = strf("{}{:05}", kRankPrefix, rank);
  if (!frozen.empty()) name += strf(".{}{}", kFrozenPrefix, frozen);
  if (!suffix.empty()) name += "." + suffix;
  return name + ".safetensors";
}

std::optional<FileName> name_in_path(const std::string& path) {
  const std::vector<std::string> parts = split(path, '/');
  const bool is_beside = parts.size() == 3 && parts[0] == ".." && parts[1].starts_with("step-");
  return FileName::parse(is_beside ? parts[2] : path);
}

std::string frozen_digest(std::string_view bytes) { return digest_of(bytes).substr(0, 16); }

}  // namespace dtrain::runtime
