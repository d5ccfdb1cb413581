#include <unistd.h>

#include <csignal>

#include "dtrain/error.h"
#include "dtrain/files.h"
#include "dtrain/text.h"
#include "launcher/cli/commands.h"
#include "launcher/cli/parser.h"
#include "launcher/job/signal_watcher.h"
#include "launcher/output/console.h"
#include "rendezvous/store_server.h"

namespace dtrain::launch {

namespace {

int run_store(const std::vector<std::string>& arguments) {
  const Usage usage{
      .description =
          "Run the rendezvous store alone, for PyTorch's TCPStore clients, until interrupted.",
      .synopsis = "Usage: dtrain store [--host ADDRESS] [--port PORT]",
      .examples =
          "\nIt prints \"listening on ADDRESS:PORT\". The protocol has no authentication.\n"};
  const auto given = parse_options("store", usage, arguments, store_command().options);
  if (!given) return EXIT_SUCCESS;

  store::ServerOptions settings;
  for (const std::string& host : given->values.at("host")) settings.host = host;
  for (const std::string& text : given->values.at("port")) {
    const std::int64_t port = to_integer(text).value_or(-1);
    if (port < 0 || port > 65535)
      throw InputError(strf("--port must be from 0 to 65535, not {}", in_quotes(text)));
    settings.port = static_cast<std::uint16_t>(port);
  }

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
  return {"store",
          "Run the rendezvous store alone",
          {{"host", '\0', "ADDRESS", "The only address to listen on. Default: 127.0.0.1"},
           {"port", '\0', "PORT", "The port; by default a free one."}},
          run_store};
}

}  // namespace dtrain::launch
