#pragma once

#include <map>
#include <string>
#include <string_view>
#include <vector>

// What a command shows of its secrets when others may see it.
namespace dtrain::launch {

inline constexpr std::string_view kMask = "***";

/// Whether an option or a variable of this name is likely to hold a secret, as `--api-key` and
/// `HF_TOKEN` do and `--max-tokens` does not.
bool names_a_secret(std::string_view name);

/// `words` with kMask for the values of such names, for passwords in URLs, and for tokens of
/// well-known forms, also within a word such as a shell's script. What it hides is added to
/// `secrets`.
std::vector<std::string> mask_secrets(std::vector<std::string> words,
                                      std::vector<std::string>& secrets);

/// Whether `mask_secrets` would hide any of that variable.
bool holds_a_secret(const std::string& name, const std::string& value);

/// `text` with kMask for each of `secrets` that is too long to be there by chance.
std::string without_secrets(std::string text, std::vector<std::string> secrets);

/// Adds what the variables hold of secrets. Those of `--env` may have one under any name.
enum class Variables { kInherited, kGiven };
void add_secrets(const std::map<std::string, std::string>& variables, Variables kind,
                 std::vector<std::string>& secrets);

/// A message with kMask for `secrets`, and for whatever else in it has the form of one.
std::string masked_message(const std::string& text, const std::vector<std::string>& secrets);

}  // namespace dtrain::launch
