#include "dtrain/config/variables.h"

#include <cstdlib>

#include "dtrain/error.h"
#include "dtrain/text.h"

namespace dtrain::config {
namespace {

std::string value_for(std::string_view reference) {
  const std::size_t split_at = reference.find(":-");
  const std::string name(reference.substr(0, split_at));
  const char* const value = std::getenv(name.c_str());
  if (split_at != std::string_view::npos && (value == nullptr || *value == '\0'))
    return std::string(reference.substr(split_at + 2));
  if (value != nullptr) return value;
  throw InputError(
      strf("uses the variable {}, which is not set; export it, or write ${{NAME:-default}}",
           in_quotes(name)));
}

std::string expand(std::string_view text) {
  std::string result;
  for (std::size_t start = 0; (start = text.find("${")) != std::string_view::npos;) {
    if (start > 0 && text[start - 1] == '$') {
      result.append(text.substr(0, start)).append("{");
      text.remove_prefix(start + 2);
      continue;
    }
    const std::size_t end = text.find('}', start);
    if (end == std::string_view::npos)
      throw InputError("has a '${' that never closes; add the '}', or write '$${'");
    result.append(text.substr(0, start)).append(value_for(text.substr(start + 2, end - start - 2)));
    if (result.size() > kMaxDocumentBytes)
      throw InputError(strf("expands to more than {} MiB", kMaxDocumentBytes >> 20));
    text.remove_prefix(end + 1);
  }
  return result.append(text);
}

}  // namespace

bool expands_variables(const std::string& key) {
  return key != "launch.command" && key != "launch.log_line_prefix_template" &&
         key != "launch.on_event" && key != "launch.health_check";
}

Node with_variables_expanded(Node value) {
  value.text = expand(value.text);
  for (Node& item : value.items) item = with_variables_expanded(std::move(item));
  return value;
}

Node with_variables_escaped(Node value) {
  value.text = replace_all(value.text, "${", "$${");
  for (Node& item : value.items) item = with_variables_escaped(std::move(item));
  return value;
}

}  // namespace dtrain::config
