#include "runtime/rank/error_file.h"

#include <nlohmann/json.hpp>

#include "dtrain/config/scalar.h"
#include "dtrain/json.h"

namespace dtrain {
namespace {

const Json& member(const Json& object, const char* name) {
  static const Json kAbsent;
  return object.is_object() && object.contains(name) ? object[name] : kAbsent;
}

std::string text_of(const Json& value) { return value.is_string() ? value.get<std::string>() : ""; }

double seconds_of(const Json& value) {
  return value.is_number() ? value.get<double>() : config::parse_number(text_of(value)).value_or(0);
}

}  // namespace

std::optional<RecordedError> RecordedError::parse(std::string_view json) {
  const Json root = parse_shallow(json);
  const Json& message = member(root, "message");
  if (message.is_string()) {
    return RecordedError{.message = text_of(message),
                         .time = seconds_of(member(root, "timestamp"))};
  }
  if (!member(message, "message").is_string()) return std::nullopt;
  const Json& extra = member(message, "extraInfo");
  return RecordedError{.message = text_of(member(message, "message")),
                       .stack = text_of(member(extra, "py_callstack")),
                       .time = seconds_of(member(extra, "timestamp")),
                       .permanent = member(extra, "permanent") == true};
}

std::string RecordedError::to_json(std::optional<int> exit_code) const {
  Json extra{{"py_callstack", stack},
             {"timestamp", std::to_string(static_cast<std::int64_t>(time))}};
  if (permanent) extra["permanent"] = true;
  Json body{{"message", message}, {"extraInfo", extra}};
  if (exit_code) body["errorCode"] = *exit_code;
  return to_text(Json{{"message", body}});
}

}  // namespace dtrain
