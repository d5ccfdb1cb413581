#include "rendezvous/store_protocol.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <utility>

#include "dtrain/text.h"

namespace dtrain::store {
namespace {

// The fields of each request: K key, V value, 4 and 8 integers of that width, and N a count that
// repeats the fields after it.
constexpr std::array<std::string_view, static_cast<std::size_t>(Op::kBarrier) + 1> kLayouts{
    "4",    // VALIDATE
    "KV",   // SET
    "KVV",  // COMPARE_SET
    "K",    // GET
    "K8",   // ADD
    "NK",   // CHECK
    "NK",   // WAIT
    "",     // GETNUMKEYS
    "K",    // DELETE_KEY
    "KV",   // APPEND
    "NK",   // MULTI_GET
    "NKV",  // MULTI_SET
    "",     // CANCEL_WAIT
    "4",    // PING
    "KV",   // QUEUE_PUSH
    "K",    // QUEUE_POP
    "K",    // QUEUE_LEN
    "",     // LIST_KEYS
    "K8",   // BARRIER
};

template <class Integer>
void append_raw(std::string& out, Integer value) {
  out.append(reinterpret_cast<const char*>(&value), sizeof value);
}

template <class Integer>
Integer read_raw(const std::string& bytes) {
  Integer value;
  std::memcpy(&value, bytes.data(), sizeof value);
  return value;
}

std::size_t move_bytes(std::string_view& input, std::string& into, std::size_t most) {
  const std::size_t count = std::min(most, input.size());
  into.append(input.substr(0, count));
  input.remove_prefix(count);
  return count;
}

// Before 2.2 PyTorch sends no VALIDATE, and its opcodes end here. It cannot be served, because 2.0
// and 2.1 open alike and then mean different requests by the same opcode.
constexpr std::uint8_t kLastOldOpcode = 11;

[[noreturn]] void refuse_first_byte(std::uint8_t byte) {
  throw ProtocolError(strf("not a TCPStore client (first byte {:#04x})", int{byte}));
}

/// `greeting` has a connection's first byte, and its next four as a number.
void check_greeting(const Request& greeting) {
  if (greeting.op == Op::kValidate && greeting.number == kMagic) return;
  // An old client has the length of a key there, or a count of keys.
  if (greeting.number > 0 && std::cmp_less_equal(greeting.number, kMaxKeyBytes)) {
    throw ProtocolError(
        "this looks like PyTorch 2.1 or older, whose TCPStore has another protocol; dtrain needs "
        "PyTorch 2.2 or newer");
  }
  if (greeting.op != Op::kValidate) refuse_first_byte(static_cast<std::uint8_t>(greeting.op));
  throw ProtocolError(strf("not a TCPStore client (magic number {:#x})", greeting.number));
}

}  // namespace

void append_u32(std::string& out, std::uint32_t value) { append_raw(out, value); }
void append_i64(std::string& out, std::int64_t value) { append_raw(out, value); }

void append_string(std::string& out, std::string_view value) {
  append_raw<std::uint64_t>(out, value.size());
  out.append(value);
}

std::string encode(const Request& request) {
  std::string out(1, static_cast<char>(request.op));
  std::string_view layout = kLayouts.at(static_cast<std::size_t>(request.op));
  std::size_t repeats = 1;
  if (layout.starts_with('N')) {
    layout.remove_prefix(1);
    repeats = request.keys.size();
    append_raw<std::uint64_t>(out, repeats);
  }
  std::size_t value = 0;
  for (std::size_t repeat = 0; repeat < repeats; ++repeat) {
    for (const char field : layout) {
      if (field == 'K') append_string(out, request.keys.at(repeat));
      if (field == 'V') append_string(out, request.values.at(value++));
      if (field == '4') append_u32(out, static_cast<std::uint32_t>(request.number));
      if (field == '8') append_i64(out, request.number);
    }
  }
  return out;
}

std::optional<Request> Decoder::next(std::string_view& input) {
  while (!input.empty()) {
    if (!inside_request_) {
      begin_request(static_cast<std::uint8_t>(input.front()));
      input.remove_prefix(1);
    }
    if (!read_fields(input)) break;
    inside_request_ = false;
    if (validated_) return std::move(request_);
    check_greeting(request_);
    validated_ = true;
  }
  return std::nullopt;
}

void Decoder::begin_request(std::uint8_t opcode) {
  const auto op = static_cast<Op>(opcode);
  if (!validated_ && opcode > kLastOldOpcode) refuse_first_byte(opcode);
  if (validated_ && op == Op::kValidate) throw ProtocolError("a second VALIDATE");
  if (opcode >= kLayouts.size()) throw ProtocolError(strf("unknown opcode {}", int{opcode}));
  request_ = {.op = op};
  layout_ = kLayouts[validated_ ? opcode : static_cast<std::size_t>(Op::kValidate)];
  field_ = 0;
  repeats_ = layout_.empty() ? 0 : 1;
  request_bytes_ = 0;
  inside_request_ = true;
}

bool Decoder::read_fields(std::string_view& input) {
  while (repeats_ > 0) {
    switch (const char field = layout_[field_]) {
      case 'N':
        if (!read_integer(input, sizeof(std::uint64_t))) return false;
        if (integer_ > kMaxKeys) {
          throw ProtocolError(
              strf("{} keys in one request, over the limit of {}", integer_, kMaxKeys));
        }
        repeats_ = integer_;
        layout_.remove_prefix(1);
        continue;
      case 'K':
        if (!read_string(input, request_.keys, kMaxKeyBytes)) return false;
        break;
      case 'V':
        if (!read_string(input, request_.values, kMaxValueBytes)) return false;
        break;
      default:
        if (!read_integer(input, static_cast<std::size_t>(field - '0'))) return false;
        request_.number = static_cast<std::int64_t>(integer_);
    }
    if (++field_ == layout_.size()) {
      field_ = 0;
      --repeats_;
    }
  }
  return true;
}

bool Decoder::read_integer(std::string_view& input, std::size_t width) {
  move_bytes(input, partial_integer_, width - partial_integer_.size());
  if (partial_integer_.size() < width) return false;
  integer_ = width == sizeof(std::uint32_t) ? read_raw<std::uint32_t>(partial_integer_)
                                            : read_raw<std::uint64_t>(partial_integer_);
  partial_integer_.clear();
  return true;
}

bool Decoder::read_string(std::string_view& input, std::vector<std::string>& into,
                          std::size_t limit) {
  if (string_remaining_ == 0) {
    if (!read_integer(input, sizeof(std::uint64_t))) return false;
    if (integer_ > limit) {
      throw ProtocolError(strf("a {} of {} bytes, over the limit of {}",
                               limit == kMaxKeyBytes ? "key" : "value", integer_, limit));
    }
    request_bytes_ += integer_;
    if (request_bytes_ > kMaxMessageBytes) {
      throw ProtocolError(strf("a request over the limit of {} bytes", kMaxMessageBytes));
    }
    string_remaining_ = integer_;
    into.emplace_back();
  }
  string_remaining_ -= move_bytes(input, into.back(), string_remaining_);
  return string_remaining_ == 0;
}

}  // namespace dtrain::store
