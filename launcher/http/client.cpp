#include "launcher/http/client.h"

#include <atomic>

#include <boost/asio/connect.hpp>
#include <boost/asio/executor_work_guard.hpp>
#include <boost/asio/io_context.hpp>
#include <boost/asio/ip/tcp.hpp>
#include <boost/asio/post.hpp>
#include <boost/asio/ssl.hpp>
#include <boost/asio/ssl/impl/src.hpp>
#include <boost/beast/core/flat_buffer.hpp>
#include <boost/beast/http.hpp>

#include "dtrain/error.h"
#include "dtrain/text.h"
#include "runtime/ipc/addresses.h"

namespace dtrain::launch::http {
namespace {

namespace asio = boost::asio;
namespace beast = boost::beast;
using asio::ip::tcp;
using boost::system::error_code;

void trust_the_system(asio::ssl::context& context) {
  // OpenSSL is linked in, so its own idea of these paths is that of the machine that built it.
  const char* const chosen = std::getenv("SSL_CERT_FILE");
  for (const char* file :
       {chosen, "/etc/ssl/certs/ca-certificates.crt", "/etc/pki/tls/certs/ca-bundle.crt"}) {
    error_code error;
    if (file == nullptr) continue;
    context.load_verify_file(file, error);
    if (!error) return;
  }
  throw InputError(
      "--rdzv-conf: this machine lists no certificate authorities; name etcd's with ca_cert=FILE");
}

asio::ssl::context make_context(const Tls& tls) {
  ::OPENSSL_init_ssl(OPENSSL_INIT_NO_LOAD_CONFIG, nullptr);
  asio::ssl::context context(asio::ssl::context::tls_client);
  context.set_verify_mode(asio::ssl::verify_peer);
  context.set_password_callback([](std::size_t, auto) { return std::string(); });
  const auto load = [](const char* key, const fs::path& file, const auto& use) {
    try {
      use(asio::buffer(read_file(file)));
    } catch (const boost::system::system_error& error) {
      throw InputError(
          strf("--rdzv-conf: {} {} is of no use ({}); it must be in PEM form, without a password",
               key, in_quotes(file.native()), error.code().message()));
    } catch (const std::system_error& error) {
      throw InputError(strf("--rdzv-conf: {}: {}", key, error.what()));
    }
  };
  if (tls.ca_cert.empty()) trust_the_system(context);
  if (!tls.ca_cert.empty())
    load("ca_cert", tls.ca_cert, [&](auto bytes) { context.add_certificate_authority(bytes); });
  if (tls.cert.empty()) return context;
  load("ssl_cert", tls.cert, [&](auto bytes) { context.use_certificate_chain(bytes); });
  load("ssl_cert_key", tls.key.empty() ? tls.cert : tls.key,
       [&](auto bytes) { context.use_private_key(bytes, asio::ssl::context::pem); });
  return context;
}

}  // namespace

/// One request and its reply.
class Exchange : public std::enable_shared_from_this<Exchange> {
  /// A handler that goes on with `next` unless the step has failed.
  template <class Next>
  auto then(Next next) {
    return [self = shared_from_this(), next](const error_code& error, const auto&... results) {
      if (error && !self->outcome_) self->outcome_ = error;
      if (!self->outcome_) next(results...);
    };
  }

 public:
  Exchange(asio::io_context& io, asio::ssl::context* tls, const Request& request)
      : host_(request.host),
        port_(std::to_string(request.port)),
        resolver_(io),
        socket_(io),
        request_(beast::http::verb::post, request.target, 11, request.body) {
    request_.set(beast::http::field::host, with_port(host_, request.port));
    request_.set(beast::http::field::content_type, "application/json");
    request_.keep_alive(false);
    request_.prepare_payload();
    if (tls == nullptr) return;
    auto& secure = secure_.emplace(socket_, *tls);
    secure.set_verify_callback(asio::ssl::host_name_verification(host_));
    if (!is_numeric(host_))
      ::SSL_ctrl(secure.native_handle(), SSL_CTRL_SET_TLSEXT_HOSTNAME, TLSEXT_NAMETYPE_host_name,
                 host_.data());
  }

  void start() {
    resolver_.async_resolve(
        host_, port_, tcp::resolver::numeric_service, then([this](const auto& found) {
          asio::async_connect(socket_, found, then([this](const auto& /*endpoint*/) {
                                if (!secure_) return converse(socket_);
                                secure_->async_handshake(asio::ssl::stream_base::client,
                                                         then([this] { converse(*secure_); }));
                              }));
        }));
  }

  void cancel() {
    outcome_ = outcome_.value_or(asio::error::timed_out);
    error_code ignored;
    socket_.close(ignored);
  }

  const std::optional<error_code>& outcome() const { return outcome_; }
  std::string& body() { return reply_.get().body(); }

 private:
  template <class Stream>
  void converse(Stream& stream) {
    beast::http::async_write(stream, request_,
                             then([this, &stream](std::size_t) { read(stream); }));
  }

  template <class Stream>
  void read(Stream& stream) {
    beast::http::async_read_some(stream, buffer_, reply_, then([this, &stream](std::size_t) {
                                   if (!reply_.is_done()) return read(stream);
                                   outcome_ = error_code();
                                 }));
  }

  std::string host_;
  std::string port_;
  tcp::resolver resolver_;
  tcp::socket socket_;
  std::optional<asio::ssl::stream<tcp::socket&>> secure_;
  beast::http::request<beast::http::string_body> request_;
  beast::flat_buffer buffer_;
  beast::http::response_parser<beast::http::string_body> reply_;
  std::optional<error_code> outcome_;
};

class Client::Impl {
 public:
  std::shared_ptr<Exchange> start(const Request& request) {
    auto exchange = std::make_shared<Exchange>(io, tls ? &*tls : nullptr, request);
    exchange->start();
    return exchange;
  }

  std::optional<asio::ssl::context> tls;
  asio::io_context io{1};
  asio::executor_work_guard<asio::io_context::executor_type> work{io.get_executor()};
  std::shared_ptr<Exchange> held;
  std::atomic<bool> is_woken = false;
};

Client::Client(const std::optional<Tls>& tls) : impl_(std::make_unique<Impl>()) {
  if (tls) impl_->tls.emplace(make_context(*tls));
}

Client::~Client() = default;

std::string Client::post(const Request& request, Duration patience) {
  const std::shared_ptr<Exchange> exchange = impl_->start(request);
  const Time deadline = Clock::now() + patience;
  while (!exchange->outcome() && impl_->io.run_one_until(deadline) > 0) {
  }
  exchange->cancel();
  if (const error_code error = exchange->outcome().value())
    throw Error(error.message(), error.category() == asio::error::get_ssl_category());
  return std::move(exchange->body());
}

void Client::post_and_hold(const Request& request) {
  hang_up();
  impl_->held = impl_->start(request);
}

void Client::wait(Time deadline, const std::optional<Request>& stream) {
  const std::shared_ptr<Exchange> exchange = stream ? impl_->start(*stream) : nullptr;
  const auto has_news = [&] {
    return exchange && (exchange->outcome() || std::ranges::count(exchange->body(), '\n') > 1);
  };
  while (!impl_->is_woken && !has_news() && impl_->io.run_one_until(deadline) > 0) {
  }
  exchange ? exchange->cancel() : void(impl_->is_woken = false);
}

void Client::wake() {
  impl_->is_woken = true;
  asio::post(impl_->io, [] {});
}

void Client::hang_up() {
  if (const auto held = std::exchange(impl_->held, nullptr)) held->cancel();
}

}  // namespace dtrain::launch::http
