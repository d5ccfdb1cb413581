#include "rendezvous/pmi.h"
#include "tests/fuzz/fuzzing.h"
#include "tests/fuzz/sessions.h"

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  using namespace dtrain;
  test::Connections<store::PmiState> connections;
  store::PmiState state(
      {2, 1},
      [&](store::ClientId client, std::string_view reply) {
        test::require(connections.is_open(client) && reply.starts_with("cmd=") &&
                      reply.ends_with('\n'));
      },
      [](int rank, std::int64_t /*code*/) { test::require(rank >= 0 && rank < 3); });
  connections.feed(state, {reinterpret_cast<const char*>(data), size});
  return 0;
}
