#pragma once

#include <cstdint>
#include <optional>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

// The wire format of c10d's TCPStore. A request is an opcode and its fields, with no length in
// front. Integers are in host byte order; a string is a u64 length and its bytes.
namespace dtrain::store {

enum class Op : std::uint8_t {
  kValidate,
  kSet,
  kCompareSet,
  kGet,
  kAdd,
  kCheck,
  kWait,
  kGetNumKeys,
  kDeleteKey,
  kAppend,
  kMultiGet,
  kMultiSet,
  kCancelWait,
  kPing,
  kQueuePush,
  kQueuePop,
  kQueueLen,
  kListKeys,
  kBarrier,
};

inline constexpr std::uint32_t kMagic = 0x3C85F7CE;

// PyTorch's limits.
inline constexpr std::size_t kMaxKeyBytes = 8192;
inline constexpr std::size_t kMaxValueBytes = 8 << 20;
inline constexpr std::size_t kMaxKeys = 131072;

/// Our own limit on a whole request or reply, which the limits above would let reach a terabyte.
inline constexpr std::size_t kMaxMessageBytes = 256 << 20;

struct Request {
  Op op = Op::kValidate;
  std::vector<std::string> keys;
  std::vector<std::string> values;
  std::int64_t number = 0;  ///< The magic, nonce, increment or barrier size.

  bool operator==(const Request&) const = default;
};

/// The peer broke the protocol. There is no error reply, so its connection is closed.
class ProtocolError : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

void append_u32(std::string& out, std::uint32_t value);
void append_i64(std::string& out, std::int64_t value);
void append_string(std::string& out, std::string_view value);

/// The bytes that a client sends for `request`.
std::string encode(const Request& request);

/// Turns one connection's bytes into requests, however they are cut up. It looks at each byte
/// once, and holds only bytes that have arrived: an announced length reserves nothing.
class Decoder {
 public:
  /// Consumes `input` up to the end of the next request and returns that, or consumes it all and
  /// returns nothing. The opening VALIDATE is checked and not returned. Throws ProtocolError.
  std::optional<Request> next(std::string_view& input);

  bool validated() const { return validated_; }
  bool inside_request() const { return inside_request_; }

 private:
  void begin_request(std::uint8_t opcode);
  bool read_fields(std::string_view& input);
  bool read_integer(std::string_view& input, std::size_t width);
  bool read_string(std::string_view& input, std::vector<std::string>& into, std::size_t limit);

  Request request_;
  std::string_view layout_;  // the fields of the request, or of each of its repeats
  std::size_t field_ = 0;
  std::uint64_t repeats_ = 0;
  std::size_t request_bytes_ = 0;
  std::string partial_integer_;
  std::uint64_t integer_ = 0;
  std::size_t string_remaining_ = 0;
  bool inside_request_ = false;
  bool validated_ = false;
};

}  // namespace dtrain::store
