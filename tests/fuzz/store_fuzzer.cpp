// Feeds bytes to the store's decoder, whole and in pieces, and the requests to its state.
#include <algorithm>
#include <cstdlib>

#include "rendezvous/store_state.h"

namespace {

using namespace dtrain::store;

struct Decoded {
  std::vector<Request> requests;
  bool refused = false;

  bool operator==(const Decoded&) const = default;
};

Decoded decode(std::string_view bytes, std::size_t piece_size) {
  Decoded result;
  Decoder decoder;
  try {
    for (; !bytes.empty(); bytes.remove_prefix(std::min(piece_size, bytes.size()))) {
      std::string_view piece = bytes.substr(0, piece_size);
      while (auto request = decoder.next(piece)) result.requests.push_back(std::move(*request));
    }
  } catch (const ProtocolError&) {
    result.refused = true;
  }
  return result;
}

void require(bool condition) {
  if (!condition) std::abort();
}

}  // namespace

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  if (size == 0) return 0;
  const std::string greeting = data[0] == 0 ? "" : encode({.op = Op::kValidate, .number = kMagic});
  const std::string bytes =
      greeting + std::string(reinterpret_cast<const char*>(data) + 1, size - 1);

  const Decoded whole = decode(bytes, bytes.size());
  require(whole == decode(bytes, 1 + (data[0] % 16)));

  constexpr ClientId kClients = 3;
  State state([](ClientId client, std::string_view) { require(client < kClients); });
  std::string encoded = encode({.op = Op::kValidate, .number = kMagic});
  ClientId client = 0;
  for (const Request& request : whole.requests) {
    encoded += encode(request);
    client = (client + 1) % kClients;
    try {
      state.handle(client, request);
    } catch (const ProtocolError&) {
      state.disconnect(client);
    }
  }
  require(whole.requests.empty() || bytes.starts_with(encoded));
  for (client = 0; client < kClients; ++client) state.disconnect(client);
  require(state.waiting_clients() == 0);
  return 0;
}
