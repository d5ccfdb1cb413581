#include "dtrain/config/json_fragments.h"

#include <cmath>

#include "dtrain/text.h"

namespace dtrain::config {
namespace {

// Editors take 1e-3, 1_000, yes and ${VAR} for text.
std::string or_text_like(const std::string& schema, std::string_view pattern) {
  return strf(R"({{"anyOf": [{}, {{"type": "string", "pattern": "{}|\\$\\{{"}}]}})", schema,
              pattern);
}

constexpr std::string_view kNumeral = "^[-+]?[0-9._]+([eE][-+]?[0-9]+)?$";

std::string in_any_case(const std::vector<std::string>& words) {
  std::string pattern;
  for (const char letter : join(words, "|")) {
    const std::string one(1, letter);
    const std::string upper = to_upper(one);
    pattern += upper == one ? one : std::string{'[', letter, upper[0], ']'};
  }
  return "^(" + pattern + ")$";
}

}  // namespace

std::string schema_of(IntegerRange range) {
  return or_text_like(
      strf(R"({{"type": "integer", "minimum": {}, "maximum": {}}})", range.min, range.max),
      kNumeral);
}

std::string schema_of(NumberRange range) {
  std::string bounds = strf(R"("minimum": {})", range.min);
  if (!std::isinf(range.below)) bounds += strf(R"(, "exclusiveMaximum": {})", range.below);
  if (!std::isinf(range.at_most)) bounds += strf(R"(, "maximum": {})", range.at_most);
  return or_text_like(strf(R"({{"type": "number", {}}})", bounds), kNumeral);
}

std::string schema_of(const std::vector<std::string>& names) {
  return or_text_like(strf(R"({{"enum": ["{}"]}})", join(names, R"(", ")")), in_any_case(names));
}

std::string schema_of_boolean() {
  return or_text_like(R"({"enum": [true, false, 0, 1]})",
                      in_any_case({"true", "false", "yes", "no", "on", "off"}));
}

std::string schema_of_scalar() { return R"({"type": ["string", "number", "boolean", "null"]})"; }

}  // namespace dtrain::config
