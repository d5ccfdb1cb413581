#include "launcher/plan/python_source.h"

#include <algorithm>
#include <span>
#include <vector>

namespace dtrain::launch {
namespace {

using Tokens = std::span<const std::string_view>;

bool is_word_letter(char letter) {
  const auto byte = static_cast<unsigned char>(letter);
  return std::isalnum(byte) != 0 || byte == '_' || byte > 0x7F;
}

/// `code` begins with a quote.
std::size_t length_of_string(std::string_view code) {
  const std::string_view quote = code.substr(0, code.starts_with(std::string(3, code[0])) ? 3 : 1);
  std::size_t at = quote.size();
  while (at < code.size() && (code[at] != quote[0] || !code.substr(at).starts_with(quote))) {
    if (code[at] == '\n' && quote.size() == 1) return at;
    at += code[at] != '\\' ? 1 : code.substr(at + 1).starts_with("\r\n") ? 3 : 2;
  }
  return std::min(at + quote.size(), code.size());
}

std::size_t length_of_token(std::string_view code) {
  if (code[0] == '"' || code[0] == '\'') return length_of_string(code);
  if (code[0] == ' ') return std::min(code.find_first_not_of(' '), code.size());
  if (code[0] == '#') return std::min(code.find_first_of("\r\n"), code.size());
  if (code[0] == '\\')
    return std::min<std::size_t>(code.starts_with("\\\r\n") ? 3 : 2, code.size());
  const auto length = std::ranges::find_if_not(code, is_word_letter) - code.begin();
  return std::max<std::size_t>(static_cast<std::size_t>(length), 1);
}

/// The dotted names in `a.b as c, d`.
std::vector<std::string> listed_names(Tokens tokens) {
  std::vector<std::string> names{""};
  bool is_alias = false;
  for (const std::string_view token : tokens) {
    if (token == ",") names.emplace_back();
    is_alias = token == "as" || (is_alias && token != ",");
    if (!is_alias && (token == "." || is_word_letter(token[0]))) names.back() += token;
  }
  std::erase(names, "");
  return names;
}

void note_statement(Tokens tokens, std::set<std::string>& imports) {
  const auto keyword = std::ranges::find(tokens, "import");
  if (keyword == tokens.end()) return;
  std::string package;
  if (tokens[0] == "from") {
    const auto names = listed_names({tokens.begin() + 1, keyword});
    if (names.empty()) return;
    imports.insert(names[0]);
    package = names[0].ends_with('.') ? names[0] : names[0] + '.';
  }
  for (const std::string& name : listed_names({keyword + 1, tokens.end()}))
    imports.insert(package + name);
}

void note_word(std::string_view word, PythonSource& source) {
  source.makes_torch_group |= word == "init_process_group" || word == "init_device_mesh" ||
                              word == "DistributedDataParallel";
  source.names_launch |= word == "launch";
  source.uses_spmd |= word == "use_spmd";
}

}  // namespace

void PythonSource::merge(PythonSource other) {
  imports.merge(other.imports);
  makes_torch_group |= other.makes_torch_group;
  names_launch |= other.names_launch;
  uses_spmd |= other.uses_spmd;
}

bool PythonSource::has_import(const std::string& module) const {
  const auto part = imports.lower_bound(module + '.');
  return imports.contains(module) || (part != imports.end() && part->starts_with(module + '.'));
}

PythonSource scan_python(std::string_view code) {
  constexpr std::string_view kByteOrderMark = "\xEF\xBB\xBF";
  if (code.starts_with(kByteOrderMark)) code.remove_prefix(kByteOrderMark.size());
  PythonSource source;
  std::vector<std::string_view> statement;
  // Only the brackets of an import matter, so an odd one elsewhere cannot hide the rest of a file.
  bool is_in_brackets = false;
  while (!code.empty()) {
    const std::string_view token = code.substr(0, length_of_token(code));
    code.remove_prefix(token.size());
    if (token == "(" && !statement.empty() && statement.back() == "import") is_in_brackets = true;
    if (token == ")") is_in_brackets = false;
    if (!is_in_brackets && (token == "\n" || token == "\r" || token == ";" || token == ":")) {
      note_statement(statement, source.imports);
      statement.clear();
    } else if (is_word_letter(token[0]) || token == "." || token == ",") {
      statement.push_back(token);
      note_word(token, source);
    }
  }
  note_statement(statement, source.imports);
  return source;
}

}  // namespace dtrain::launch
