#pragma once

#include <string>

// The schema, written out for editors and for the manual.
namespace dtrain::config {

std::string json_schema();

/// A Markdown table of every key outside `launch`.
std::string reference_table();

}  // namespace dtrain::config
