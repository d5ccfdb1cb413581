#include "dtrain/config/document.h"

#include <algorithm>
#include <map>
#include <optional>
#include <sstream>

#include <yaml-cpp/emitter.h>
#include <yaml-cpp/emittermanip.h>
#include <yaml-cpp/eventhandler.h>
#include <yaml-cpp/exceptions.h>
#include <yaml-cpp/parser.h>

#include "dtrain/config/scalar.h"
#include "dtrain/encoding.h"
#include "dtrain/text.h"

namespace dtrain::config {
namespace {

using Kind = Node::Kind;

std::size_t weight(const Node& node) {
  std::size_t total = sizeof(Node) + node.text.size() + node.key.size();
  for (const Node& item : node.items) total += weight(item);
  return total;
}

std::size_t depth(const Node& node) {
  std::size_t deepest = 0;
  for (const Node& item : node.items) deepest = std::max(deepest, depth(item));
  return deepest + 1;
}

// Builds the tree from parser events, because yaml-cpp's own tree ignores merges, hides duplicate
// keys and accepts an alias to itself.
class TreeBuilder final : public YAML::EventHandler {
 public:
  explicit TreeBuilder(Document& document) : document_(document) {}

  /// The line of the last scalar, if that was quoted.
  std::optional<int> last_quote_line() const { return last_quote_line_; }

  void OnDocumentStart(const YAML::Mark& /*mark*/) override {}
  void OnDocumentEnd() override {}

  void OnNull(const YAML::Mark& mark, YAML::anchor_t anchor) override {
    add(Node{.line = mark.line + 1}, mark, anchor);
  }

  void OnAlias(const YAML::Mark& mark, YAML::anchor_t anchor) override {
    const auto found = anchors_.find(anchor);
    if (found == anchors_.end()) {
      throw YAML::ParserException(mark, "this alias refers to the value that contains it");
    }
    check_nesting(depth(found->second), mark);
    spend(weight(found->second), mark);
    add(found->second, mark, YAML::NullAnchor);
  }

  void OnScalar(const YAML::Mark& mark, const std::string& tag, YAML::anchor_t anchor,
                const std::string& value) override {
    last_quote_line_ = tag == "!" ? std::optional(mark.line + 1) : std::nullopt;
    add(Node{.kind = Kind::kScalar, .text = value, .line = mark.line + 1}, mark, anchor);
  }

  void OnSequenceStart(const YAML::Mark& mark, const std::string& /*tag*/, YAML::anchor_t anchor,
                       YAML::EmitterStyle::value /*style*/) override {
    open(Kind::kList, mark, anchor);
  }

  void OnMapStart(const YAML::Mark& mark, const std::string& /*tag*/, YAML::anchor_t anchor,
                  YAML::EmitterStyle::value /*style*/) override {
    open(Kind::kMap, mark, anchor);
  }

  void OnSequenceEnd() override { close(); }
  void OnMapEnd() override { close(); }

 private:
  struct Open {
    Node node;
    YAML::Mark mark;
    YAML::anchor_t anchor;
    std::optional<Node> pending_key;
    std::map<std::string, int> key_lines;
    std::vector<Node> merged;
  };

  void spend(std::size_t bytes, const YAML::Mark& mark) {
    spent_ += bytes;
    if (spent_ > kMaxExpandedBytes) {
      throw YAML::ParserException(
          mark, strf("the document expands to more than {} MiB", kMaxExpandedBytes >> 20));
    }
  }

  void check_nesting(std::size_t added, const YAML::Mark& mark) const {
    if (open_.size() + added > kMaxNesting) {
      throw YAML::ParserException(mark, strf("values are nested more than {} deep", kMaxNesting));
    }
  }

  void open(Kind kind, const YAML::Mark& mark, YAML::anchor_t anchor) {
    check_nesting(1, mark);
    open_.push_back(
        {.node = {.kind = kind, .line = mark.line + 1}, .mark = mark, .anchor = anchor});
  }

  void close() {
    Open done = std::move(open_.back());
    open_.pop_back();
    for (Node& entry : done.merged) {
      const bool is_new = done.key_lines.emplace(entry.key, entry.line).second;
      if (is_new) done.node.items.push_back(std::move(entry));
    }
    add(std::move(done.node), done.mark, done.anchor);
  }

  void add(Node node, const YAML::Mark& mark, YAML::anchor_t anchor) {
    spend(sizeof(Node), mark);
    if (anchor != YAML::NullAnchor) {
      spend(weight(node), mark);
      anchors_[anchor] = node;
    }
    if (open_.empty()) {
      set_root(std::move(node));
    } else if (Open& parent = open_.back(); parent.node.kind == Kind::kList) {
      parent.node.items.push_back(std::move(node));
    } else if (parent.pending_key) {
      node.key = std::move(parent.pending_key->text);
      node.line = parent.pending_key->line;
      parent.pending_key.reset();
      add_entry(parent, std::move(node));
    } else if (node.kind == Kind::kScalar) {
      parent.pending_key = std::move(node);
    } else {
      throw YAML::ParserException(mark, "a key is missing here, or is not plain text");
    }
  }

  void set_root(Node node) {
    if (document_.root.kind == Kind::kNull) {
      document_.root = std::move(node);
    } else if (node.kind != Kind::kNull) {
      report(node.line, "a second YAML document starts here; remove the '---' before it");
    }
  }

  void add_entry(Open& map, Node entry) {
    if (entry.key == "<<") {
      merge(map, entry);
    } else if (const auto [first, is_new] = map.key_lines.emplace(entry.key, entry.line); is_new) {
      map.node.items.push_back(std::move(entry));
    } else {
      report(entry.line, strf("duplicate key {}, first set on line {}; keep one of them",
                              in_quotes(entry.key), first->second));
    }
  }

  void merge(Open& map, const Node& source) {
    if (source.kind == Kind::kMap) {
      map.merged.insert(map.merged.end(), source.items.begin(), source.items.end());
    } else if (source.kind == Kind::kList) {
      for (const Node& item : source.items) merge(map, item);
    } else {
      report(source.line, "'<<' merges mappings; give it an alias such as *defaults");
    }
  }

  void report(int line, std::string message) {
    document_.errors.push_back({line, std::move(message)});
  }

  Document& document_;
  std::vector<Open> open_;
  std::map<YAML::anchor_t, Node> anchors_;
  std::size_t spent_ = 0;
  std::optional<int> last_quote_line_;
};

void parse_into(const std::string& text, TreeBuilder& builder) {
  std::istringstream input(text);
  YAML::Parser parser(input);
  while (parser.HandleNextDocument(builder)) {
  }
}

// yaml-cpp lets an unclosed quote swallow the rest of the file, but objects to a document marker
// inside one.
bool ends_inside_quote(const std::string& text) {
  Document ignored;
  TreeBuilder builder(ignored);
  try {
    parse_into(text + "\n...\n", builder);
    return false;
  } catch (const YAML::Exception& error) {
    return error.msg == YAML::ErrorMsg::DOC_IN_SCALAR;
  }
}

constexpr std::string_view kOpenQuote =
    "a quote opens here and never closes; add the closing quote";

// A quote on a later line closes it for the parser, which then stumbles far from the cause.
bool opens_a_quote(const std::string& line) {
  const std::string plain = replace_all(line.substr(0, line.find(" #")), "\\\"", "");
  const std::size_t first = plain.find_first_of("\"'");
  if (first == std::string::npos || std::ranges::count(plain, plain[first]) % 2 == 0) return false;
  const std::string_view before = trim(std::string_view(plain).substr(0, first));
  return !before.empty() && contains(":-[,", before.substr(before.size() - 1));
}

// yaml-cpp's own words, such as "illegal map value", rarely point at the cause.
SyntaxError explain(const YAML::Exception& error, std::string_view text) {
  const int last = std::max(error.mark.line + 1, 1);
  std::string shown;
  int number = 0;
  for (const std::string& line : split(text, '\n')) {
    if (++number > last) break;
    shown = trim(line);
    if (shown.empty() || shown.starts_with('#')) continue;
    if (line.find('\t') < line.find(shown))
      return {number, "this line is indented with a tab; use spaces"};
    if (opens_a_quote(shown)) return {number, std::string(kOpenQuote)};
    if (contains(line, "\xC2\xA0"))
      return {number, "this line has a no-break space; retype its spaces"};
  }
  if (contains(shown, "${"))
    return {last,
            "inside { } or [ ], a value with a variable needs quotes, as in \"${NAME}/data\""};
  return {last, strf("not valid YAML ({}) at {}", printable(error.msg), in_quotes(shown))};
}

bool reads_as_string(const std::string& text) {
  const std::string lower = to_lower(text);
  const bool starts_like_word =
      !text.empty() && ((lower[0] >= 'a' && lower[0] <= 'z') || text[0] == '/');
  return starts_like_word && lower != "null" && !parse_boolean(text);
}

void emit(YAML::Emitter& out, const Node& node) {
  switch (node.kind) {
    case Kind::kNull:
      out << YAML::LowerNull << YAML::Null;
      break;
    case Kind::kScalar:
      if (node.is_string && !reads_as_string(node.text)) out << YAML::DoubleQuoted;
      out << node.text;
      break;
    case Kind::kList:
      out << YAML::Flow << YAML::BeginSeq;
      for (const Node& item : node.items) emit(out, item);
      out << YAML::EndSeq;
      break;
    case Kind::kMap:
      out << (node.items.empty() ? YAML::Flow : YAML::Block) << YAML::BeginMap;
      for (const Node& item : node.items) {
        emit(out << YAML::Key, Node::string(item.key));
        emit(out << YAML::Value, item);
      }
      out << YAML::EndMap;
      break;
  }
}

}  // namespace

Node Node::scalar(std::string text) { return {.kind = Kind::kScalar, .text = std::move(text)}; }

Node Node::string(std::string text) {
  return {.kind = Kind::kScalar, .text = std::move(text), .is_string = true};
}

const Node* Node::find(std::string_view name) const {
  const auto found = std::ranges::find(items, name, &Node::key);
  return kind == Kind::kMap && found != items.end() ? &*found : nullptr;
}

Document parse_yaml(std::string_view bytes) {
  if (bytes.size() > kMaxDocumentBytes) {
    return {.errors = {{1, strf("larger than {} MiB; is this really a config?",
                                kMaxDocumentBytes >> 20)}},
            .is_whole = false};
  }
  const std::string text = plain_text(bytes);
  if (text.find('\0') != std::string::npos)
    return {.errors = {{1, "is not UTF-8 text; save it as UTF-8"}}, .is_whole = false};
  Document document;
  TreeBuilder builder(document);
  try {
    parse_into(text, builder);
  } catch (const YAML::Exception& error) {
    document.errors.push_back(explain(error, text));
    document.is_whole = false;
  }
  const std::optional<int> quote_line = builder.last_quote_line();
  if (quote_line && ends_inside_quote(text)) {
    std::erase_if(document.errors, [&](const SyntaxError& error) {
      return error.line > *quote_line || error.message == kOpenQuote;
    });
    document.errors.push_back({*quote_line, std::string(kOpenQuote)});
    document.is_whole = false;
  }
  return document;
}

std::string in_one_line(const Node& node) {
  if (node.kind == Kind::kNull) return "null";
  if (node.kind == Kind::kScalar) return printable(node.text);
  std::vector<std::string> items;
  std::ranges::transform(node.items, std::back_inserter(items), in_one_line);
  return "[" + join(items, ", ") + "]";
}

std::string write_yaml(const Node& root) {
  YAML::Emitter out;
  emit(out, root);
  return std::string(out.c_str()) + '\n';
}

}  // namespace dtrain::config
