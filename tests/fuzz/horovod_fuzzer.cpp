#include "rendezvous/horovod_store.h"
#include "tests/fuzz/fuzzing.h"
#include "tests/fuzz/sessions.h"

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  using namespace dtrain;
  constexpr std::size_t kCapacity = 1024;
  test::Connections<store::HorovodState> connections;
  store::HorovodState state(
      [&](store::ClientId client, std::string_view reply) {
        const std::size_t body = reply.size() - reply.find("\r\n\r\n") - 4;
        test::require(connections.is_open(client) &&
                      contains(reply, strf("Content-Length: {}\r\n", body)));
      },
      kCapacity);
  connections.feed(state, {reinterpret_cast<const char*>(data), size});
  test::require(state.stored_bytes() <= kCapacity);
  return 0;
}
