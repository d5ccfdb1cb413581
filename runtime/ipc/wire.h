#pragma once

#include <bit>
#include <cstdint>
#include <filesystem>
#include <map>
#include <optional>
#include <stdexcept>
#include <string>
#include <string_view>
#include <type_traits>
#include <utility>
#include <variant>
#include <vector>

#include <boost/pfr/core.hpp>

// How dtrain's own processes encode messages, which are plain structs. Fields follow each other in
// order. Every number takes 8 little-endian bytes; strings and containers start with their size,
// optionals with 0 or 1, and variants with their index. Strings are bytes, in any encoding.
namespace dtrain::wire {

class MalformedMessage : public std::runtime_error {
 public:
  MalformedMessage() : std::runtime_error("a malformed message") {}
};

class Writer {
 public:
  template <class Value>
  void write(const Value& value) {
    if constexpr (std::is_integral_v<Value> || std::is_enum_v<Value>) {
      write_word(static_cast<std::uint64_t>(value));
    } else if constexpr (std::is_floating_point_v<Value>) {
      write_word(std::bit_cast<std::uint64_t>(double{value}));
    } else {
      boost::pfr::for_each_field(value, [&](const auto& field) { write(field); });
    }
  }

  void write(const std::string& text) {
    write(text.size());
    bytes_ += text;
  }

  void write(const std::filesystem::path& path) { write(path.native()); }

  template <class Item>
  void write(const std::vector<Item>& items) {
    write(items.size());
    for (const Item& item : items) write(item);
  }

  template <class Key, class Value>
  void write(const std::map<Key, Value>& entries) {
    write(entries.size());
    for (const auto& [key, value] : entries) {
      write(key);
      write(value);
    }
  }

  template <class Value>
  void write(const std::optional<Value>& maybe) {
    write(maybe.has_value());
    if (maybe) write(*maybe);
  }

  template <class... Kinds>
  void write(const std::variant<Kinds...>& one) {
    write(one.index());
    std::visit([&](const auto& value) { write(value); }, one);
  }

  std::string take() { return std::move(bytes_); }

 private:
  void write_word(std::uint64_t word) {
    for (int shift = 0; shift < 64; shift += 8) bytes_ += static_cast<char>(word >> shift);
  }

  std::string bytes_;
};

/// Sizes are believed only as far as bytes are there, so a peer's word allocates nothing.
class Reader {
 public:
  explicit Reader(std::string_view bytes) : bytes_(bytes) {}

  template <class Value>
  void read(Value& value) {
    if constexpr (std::is_integral_v<Value> || std::is_enum_v<Value>) {
      value = static_cast<Value>(read_word());
    } else if constexpr (std::is_floating_point_v<Value>) {
      value = std::bit_cast<double>(read_word());
    } else {
      boost::pfr::for_each_field(value, [&](auto& field) { read(field); });
    }
  }

  void read(std::string& text) { text = take(read_word()); }

  void read(std::filesystem::path& path) { path = take(read_word()); }

  template <class Item>
  void read(std::vector<Item>& items) {
    for (auto count = read_count(); count > 0; --count) read(items.emplace_back());
  }

  template <class Key, class Value>
  void read(std::map<Key, Value>& entries) {
    for (auto count = read_count(); count > 0; --count) {
      Key key{};
      read(key);
      read(entries[key]);
    }
  }

  template <class Value>
  void read(std::optional<Value>& maybe) {
    // Clang refuses a bare emplace() for a nested struct whose members have defaults.
    if (read_word() != 0) read(maybe.emplace(Value{}));
  }

  template <class... Kinds>
  void read(std::variant<Kinds...>& one) {
    const std::uint64_t wanted = read_word();
    if (wanted >= sizeof...(Kinds)) throw MalformedMessage();
    std::uint64_t index = 0;
    ((index++ == wanted ? read(one.template emplace<Kinds>()) : void()), ...);
  }

  bool at_end() const { return bytes_.empty(); }

 private:
  std::string_view take(std::uint64_t count) {
    if (count > bytes_.size()) throw MalformedMessage();
    const std::string_view taken = bytes_.substr(0, count);
    bytes_.remove_prefix(count);
    return taken;
  }

  std::uint64_t read_word() {
    std::uint64_t word = 0;
    int shift = 0;
    for (const char byte : take(sizeof word)) {
      word |= std::uint64_t{static_cast<unsigned char>(byte)} << shift;
      shift += 8;
    }
    return word;
  }

  std::uint64_t read_count() {
    const std::uint64_t count = read_word();
    if (count > bytes_.size()) throw MalformedMessage();
    return count;
  }

  std::string_view bytes_;
};

template <class Message>
std::string encode(const Message& message) {
  Writer writer;
  writer.write(message);
  return writer.take();
}

/// Throws MalformedMessage.
template <class Message>
Message decode(std::string_view bytes) {
  Reader reader(bytes);
  Message message{};
  reader.read(message);
  if (!reader.at_end()) throw MalformedMessage();
  return message;
}

/// On a stream, this goes before each message.
struct FrameHeader {
  std::uint64_t size = 0;
  std::uint64_t descriptors = 0;  ///< How many travel with the frame's first byte.
};

inline constexpr std::size_t kFrameHeaderBytes = 16;

inline std::string frame(const std::string& message, std::size_t descriptors = 0) {
  return encode(FrameHeader{message.size(), descriptors}) + message;
}

}  // namespace dtrain::wire
