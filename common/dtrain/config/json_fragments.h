#pragma once

#include "dtrain/config/field.h"

// The JSON Schema of each kind of value.
namespace dtrain::config {

std::string schema_of(IntegerRange range);
std::string schema_of(NumberRange range);
std::string schema_of(const std::vector<std::string>& names);
std::string schema_of_boolean();
std::string schema_of_scalar();

}  // namespace dtrain::config
