#include "launcher/http/health_server.h"

#include <boost/asio/ip/tcp.hpp>
#include <boost/asio/ip/v6_only.hpp>
#include <boost/beast/core/flat_buffer.hpp>
#include <boost/beast/http.hpp>

namespace dtrain::launch::http {
namespace {

namespace beast = boost::beast;
using asio::ip::tcp;
using boost::system::error_code;

struct Probe {
  tcp::socket socket;
  asio::steady_timer timer{socket.get_executor(), std::chrono::seconds(10)};
  beast::flat_buffer buffer;
  beast::http::request<beast::http::string_body> request;
  beast::http::response<beast::http::string_body> reply;
};

void answer(tcp::socket socket, bool is_healthy) {
  const auto probe = std::make_shared<Probe>(std::move(socket));
  probe->timer.async_wait([probe](error_code ignored) { probe->socket.close(ignored); });
  beast::http::async_read(probe->socket, probe->buffer, probe->request,
                          [probe, is_healthy](const error_code& error, std::size_t) {
                            if (error) return void(probe->timer.cancel());
                            probe->reply.result(is_healthy
                                                    ? beast::http::status::ok
                                                    : beast::http::status::service_unavailable);
                            probe->reply.keep_alive(false);
                            probe->reply.prepare_payload();
                            beast::http::async_write(
                                probe->socket, probe->reply,
                                [probe](const error_code&, std::size_t) { probe->timer.cancel(); });
                          });
}

}  // namespace

HealthServer::HealthServer(asio::io_context& io, std::uint16_t port,
                           std::function<bool()> is_healthy)
    : acceptor_(io, listen_on("", port),
                [&io, is_healthy = std::move(is_healthy)](UniqueFd client) {
                  answer({io, tcp::v6(), client.release()}, is_healthy());
                }) {}

}  // namespace dtrain::launch::http
