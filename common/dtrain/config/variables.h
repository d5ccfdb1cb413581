#pragma once

#include <string>

#include "dtrain/config/document.h"

// `${NAME}` and `${NAME:-default}` in a config's values. `$${` stands for `${`.
namespace dtrain::config {

/// False for the settings that give `${...}` a meaning of their own.
bool expands_variables(const std::string& key);

/// Throws InputError, as Binding::assign does, for a variable that is not set.
Node with_variables_expanded(Node value);

/// What expands to `value`.
Node with_variables_escaped(Node value);

}  // namespace dtrain::config
