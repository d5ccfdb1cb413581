#include <unistd.h>

#include <csignal>

#include "dtrain/error.h"
#include "dtrain/files.h"
#include "dtrain/text.h"
#include "launcher/cli/commands.h"
#include "launcher/cli/parser.h"
#include "launcher/event_loop.h"
#include "launcher/output/console.h"
#include "rendezvous/store_server.h"

namespace dtrain::launch {

namespace {

int run_store(const Given& given) {
  store::ServerOptions settings;
  settings.host = given.value("host").value_or(settings.host);
  settings.port = static_cast<std::uint16_t>(given.number("port", 0, 65535).value_or(0));

  raise_descriptor_limit();
  asio::io_context io(1);
  Console console(io);
  const SignalWatcher signals(io, {SIGINT, SIGTERM, SIGHUP}, [&](int) {
    console.flush(std::chrono::seconds(1), [&] { io.stop(); });
  });
  settings.log = [&](const std::string& message) { console.say(message); };
  const store::Server server(io, settings);
  std::ignore = write_all(STDOUT_FILENO, strf("listening on {}\n", server.address()));
  io.run();
  return EXIT_SUCCESS;
}

}  // namespace

Subcommand store_command() {
  return {
      .name = "store",
      .summary = "Run the rendezvous store alone",
      .synopsis = "[--host ADDRESS] [--port PORT]",
      .options = {{"host", '\0', "ADDRESS", "The only address to listen on. Default: 127.0.0.1"},
                  {"port", '\0', "PORT", "The port; by default a free one."}},
      .description =
          "Run the rendezvous store alone, for PyTorch's TCPStore clients, until interrupted.",
      .examples =
          "\nIt prints \"listening on ADDRESS:PORT\". The protocol has no authentication.\n",
      .body = run_store};
}

}  // namespace dtrain::launch
