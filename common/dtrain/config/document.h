#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace dtrain::config {

/// A YAML value with aliases and `<<` merges resolved. Scalars stay text: the schema, not the
/// spelling, decides their type.
struct Node {
  enum class Kind { kNull, kScalar, kList, kMap };

  Kind kind = Kind::kNull;
  std::string text;         ///< A scalar's content.
  std::vector<Node> items;  ///< A list's items or a map's values, in order.
  std::string key;          ///< Set on the values of a map.
  int line = 1;             ///< Of the key where there is one. Counts from 1.
  bool is_string = false;   ///< For writing: quote this scalar if YAML would read another type.

  static Node scalar(std::string text);
  static Node string(std::string text);

  /// The value under `name` in a map, or null.
  const Node* find(std::string_view name) const;
};

struct SyntaxError {
  int line = 1;
  std::string message;
};

struct Document {
  Node root;
  std::vector<SyntaxError> errors;
  bool is_whole = true;  ///< Whether all of it was read, in spite of any errors.
};

/// Limits that no real config comes near. Beyond them a document is refused at once.
inline constexpr std::size_t kMaxDocumentBytes = 1 << 20;
inline constexpr std::size_t kMaxNesting = 32;
inline constexpr std::size_t kMaxExpandedBytes = 16 << 20;

/// `bytes` may be UTF-8 or UTF-16, with any line ends.
Document parse_yaml(std::string_view bytes);

/// A scalar or a list for a message: `null`, `3`, `[a, b]`.
std::string in_one_line(const Node& node);

/// YAML that parse_yaml, and any other YAML reader, reads back as `root`.
std::string write_yaml(const Node& root);

}  // namespace dtrain::config
