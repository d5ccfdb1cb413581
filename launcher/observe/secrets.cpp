#include "launcher/observe/secrets.h"

#include <algorithm>
#include <array>
#include <functional>
#include <optional>

#include "dtrain/text.h"

namespace dtrain::launch {
namespace {

constexpr auto kNone = std::string_view::npos;
constexpr std::string_view kNameLetters =
    "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_-.";

/// A part of a word, up to but without `end`.
struct Span {
  std::size_t begin;
  std::size_t end;
};

std::size_t end_of_name(std::string_view word, std::size_t begin) {
  return std::min(word.find_first_not_of(kNameLetters, begin), word.size());
}

bool is_known_token(std::string_view name) {
  constexpr std::size_t kShortest = 20;
  constexpr std::array kPrefixes{"hf_",    "sk-",   "ghp_",  "gho_", "github_pat_",
                                 "glpat-", "xoxb-", "xoxp-", "AKIA", "eyJ"};
  return name.size() >= kShortest && std::ranges::any_of(kPrefixes, [&](const char* prefix) {
           return name.starts_with(prefix);
         });
}

/// The password of a URL whose scheme ends at `at`, or its user if that stands alone as a token
/// does.
std::optional<Span> password_after(std::string_view word, std::size_t at) {
  if (!word.substr(at).starts_with("://")) return std::nullopt;
  const std::size_t begin = at + 3;
  const std::string_view rest = word.substr(begin, word.find(' ', begin) - begin);
  const std::size_t colon = rest.find(':');
  // A password may have a slash, but a path may have an @ too.
  const std::size_t end =
      (colon < rest.find('/') ? rest : rest.substr(0, rest.find('/'))).rfind('@');
  if (end == kNone) return std::nullopt;
  return Span{begin + (colon < end ? colon + 1 : 0), begin + end};
}

/// The value in `name=value`, `name: value`, `"name": "value"` or `--name value`.
std::optional<Span> value_after(std::string_view word, Span name) {
  const std::size_t sign = word.find_first_not_of("\"'", name.end);
  const bool is_flag = word[name.begin] == '-';
  if (sign == kNone || !contains(is_flag ? "=: " : "=:", word.substr(sign, 1))) return std::nullopt;
  const std::size_t begin = word.find_first_not_of(' ', sign + 1);
  if (begin == kNone) return std::nullopt;
  if (word[begin] == '"' || word[begin] == '\'')
    return Span{begin + 1, std::min(word.find(word[begin], begin + 1), word.size())};
  // The value of a whole argument or of a header may have spaces.
  const bool takes_rest = name.begin == 0 || word[sign] == ':';
  return Span{begin, takes_rest ? word.size() : std::min(word.find(' ', begin), word.size())};
}

/// Whether that is prose, as in "missing key: layer.weight" or "in the forward pass: ...".
bool is_prose(std::string_view word, Span name, Span value) {
  constexpr std::array kCommonWords{"key", "token", "signature", "pass", "auth", "cookie"};
  const std::string_view first =
      word.substr(value.begin, end_of_name(word, value.begin) - value.begin);
  return word[name.end] == ':' &&
         std::ranges::count(kCommonWords,
                            to_lower(word.substr(name.begin, name.end - name.begin))) > 0 &&
         (first.size() < 12 || contains(first, "."));
}

std::optional<Span> secret_at(std::string_view word, Span name, bool is_message) {
  const std::string_view text = word.substr(name.begin, name.end - name.begin);
  if (is_known_token(text)) return name;
  if (const auto password = password_after(word, name.end)) return password;
  const auto value = names_a_secret(text) ? value_after(word, name) : std::nullopt;
  return value && is_message && is_prose(word, name, *value) ? std::nullopt : value;
}

std::string mask_within(std::string word, std::vector<std::string>& secrets,
                        bool is_message = false) {
  for (std::size_t at = word.find_first_of(kNameLetters); at != kNone;
       at = word.find_first_of(kNameLetters, at)) {
    const Span name{at, end_of_name(word, at)};
    at = name.end;
    if (const auto secret = secret_at(word, name, is_message)) {
      secrets.push_back(word.substr(secret->begin, secret->end - secret->begin));
      word.replace(secret->begin, secrets.back().size(), kMask);
      at = secret->begin + kMask.size();
    }
  }
  return word;
}

}  // namespace

bool names_a_secret(std::string_view name) {
  constexpr std::array kAnywhere{"secret", "passw", "passphrase", "credential", "authorization"};
  constexpr std::array kEndings{"token", "key", "signature", "cookie", "webhook"};
  constexpr std::array kLastWords{"auth", "pass", "pwd", "pw", "pat", "sig", "dsn"};
  const std::string lower = to_lower(name);
  const std::string last_word = lower.substr(lower.find_last_of("_-.") + 1);
  return std::ranges::any_of(kAnywhere, [&](const char* part) { return contains(lower, part); }) ||
         std::ranges::any_of(kEndings, [&](const char* end) { return lower.ends_with(end); }) ||
         std::ranges::count(kLastWords, last_word) > 0;
}

std::vector<std::string> mask_secrets(std::vector<std::string> words,
                                      std::vector<std::string>& secrets) {
  bool is_value_of_secret = false;
  for (std::string& word : words) {
    const bool is_hidden = is_value_of_secret && !word.starts_with("--");
    is_value_of_secret =
        word.starts_with('-') && end_of_name(word, 0) == word.size() && names_a_secret(word);
    if (is_hidden) secrets.push_back(word);
    word = is_hidden ? std::string(kMask) : mask_within(word, secrets);
  }
  return words;
}

bool holds_a_secret(const std::string& name, const std::string& value) {
  std::vector<std::string> secrets;
  mask_secrets({name + "=" + value}, secrets);
  return !secrets.empty();
}

std::string without_secrets(std::string text, std::vector<std::string> secrets) {
  constexpr std::size_t kShortest = 4;
  // A secret may hold a shorter one.
  std::ranges::sort(secrets, std::greater{}, &std::string::size);
  for (const std::string& secret : secrets) {
    if (secret.size() >= kShortest) text = replace_all(text, secret, kMask);
  }
  return text;
}

void add_secrets(const std::map<std::string, std::string>& variables, Variables kind,
                 std::vector<std::string>& secrets) {
  // A shorter value, such as "false" or "29500", is in many a message by chance.
  constexpr std::size_t kShortest = 6;
  for (const auto& [name, value] : variables) {
    if (name == "PWD") continue;
    mask_within(strf("{}={}", name, value), secrets);
    if (kind == Variables::kInherited && !names_a_secret(name)) continue;
    for (const std::string& line : split(value, '\n')) {
      if (line.size() >= kShortest) secrets.push_back(line);
    }
  }
}

std::string masked_message(const std::string& text, const std::vector<std::string>& secrets) {
  std::vector<std::string> lines = split(without_secrets(text, secrets), '\n');
  std::vector<std::string> ignored;
  for (std::string& line : lines) line = mask_within(line, ignored, /*is_message=*/true);
  return join(lines, "\n");
}

}  // namespace dtrain::launch
