#include "rendezvous/horovod_store.h"

#include <boost/beast/http/parser.hpp>
#include <boost/beast/http/string_body.hpp>

#include "dtrain/text.h"
#include "rendezvous/store_protocol.h"

namespace dtrain::store {
namespace {

namespace http = boost::beast::http;

std::size_t cost_of(const std::string& scope, const std::string& key, const std::string& value) {
  constexpr std::size_t kBookkeeping = 256;
  return kBookkeeping + scope.size() + key.size() + value.size();
}

}  // namespace

/// Horovod's client makes a connection for each request.
class HorovodState::Client final : public Session {
 public:
  Client(HorovodState& state, ClientId id) : state_(state), id_(id) {
    parser_.header_limit(kMaxHttpHeaderBytes);
    parser_.body_limit(kMaxValueBytes);
  }

  void receive(std::string_view& input) override {
    unparsed_ += std::exchange(input, {});
    std::string_view rest = unparsed_;
    boost::system::error_code error;
    while (!error && !rest.empty() && !parser_.is_done())
      rest.remove_prefix(parser_.put(boost::asio::buffer(rest), error));
    unparsed_.erase(0, unparsed_.size() - rest.size());
    if (error == http::error::body_limit) {
      refuse(http::status::payload_too_large,
             strf("a value for Horovod's store is over {} bytes long", kMaxValueBytes));
    }
    if (error && error != http::error::need_more) refuse_as_foreign(error.message());
    // The parser has no limit of its own on the line before a chunk.
    if (unparsed_.size() > kMaxHttpHeaderBytes && !parser_.is_done())
      refuse_as_foreign("a line is too long");
    if (parser_.is_done()) handle(parser_.get());
  }

  Stage stage() const override { return parser_.is_done() ? Stage::kOver : Stage::kInsideRequest; }

 private:
  void handle(http::request<http::string_body>& request) {
    const std::vector<std::string> path = split(request.target(), '/');
    if (path.size() != 3 || !path[0].empty() || path[1].empty() || path[2].empty())
      refuse_as_foreign("the path is not /scope/key");
    const std::string& scope = path[1];
    const std::string& key = path[2];
    if (scope == "rank_and_size" || scope == "worker_addresses") {
      refuse(http::status::not_implemented,
             "elastic Horovod is not served; unset HOROVOD_ELASTIC, and give --max-restarts or "
             "--nnodes MIN:MAX");
    }
    state_.has_been_used_ = true;
    if (request.method() == http::verb::get) {
      const std::string* const value = state_.find(scope, key);
      return value != nullptr ? reply(http::status::ok, *value) : reply(http::status::not_found);
    }
    if (request.method() == http::verb::delete_) {
      state_.finish(scope, key);
    } else if (request.method() != http::verb::put) {
      refuse_as_foreign("the method is not GET, PUT or DELETE");
    } else if (!state_.put(scope, key, std::move(request.body()))) {
      refuse(http::status::insufficient_storage,
             strf("Horovod's store is full, with {} bytes", state_.stored_bytes_));
    }
    reply(http::status::ok);
  }

  void reply(http::status status, std::string_view body = {}) const {
    state_.send_(id_, strf("HTTP/1.1 {} {}\r\nContent-Length: {}\r\nConnection: close\r\n\r\n{}",
                           static_cast<int>(status),
                           std::string_view(http::obsolete_reason(status)), body.size(), body));
  }

  [[noreturn]] void refuse(http::status status, const std::string& reason) const {
    reply(status);
    throw ProtocolError(reason);
  }

  [[noreturn]] void refuse_as_foreign(const std::string& reason) const {
    refuse(http::status::bad_request,
           strf("not a TCPStore client, nor one of Horovod's store ({})", reason));
  }

  HorovodState& state_;
  ClientId id_;
  http::request_parser<http::string_body> parser_;
  std::string unparsed_;
};

std::unique_ptr<Session> HorovodState::open(ClientId client) {
  return std::make_unique<Client>(*this, client);
}

const std::string* HorovodState::find(const std::string& scope, const std::string& key) const {
  const auto found = scopes_.find(scope);
  if (found == scopes_.end() || !found->second.values.contains(key)) return nullptr;
  return &found->second.values.at(key);
}

bool HorovodState::put(const std::string& scope, const std::string& key, std::string value) {
  const std::string* const old = find(scope, key);
  const std::size_t total =
      stored_bytes_ + cost_of(scope, key, value) - (old != nullptr ? cost_of(scope, key, *old) : 0);
  if (total > capacity_) return false;
  stored_bytes_ = total;
  // Each member puts its addresses under its number, and none is done before all have. So those
  // keys tell the size of any scope, also that of a process set, which only the program knows.
  if (to_integer(key)) scopes_[scope].unfinished.insert(key);
  scopes_[scope].values[key] = std::move(value);
  return true;
}

// Keys that stayed would mislead the ranks at their next hvd.init().
void HorovodState::finish(const std::string& scope, const std::string& member) {
  const auto found = scopes_.find(scope);
  if (found == scopes_.end()) return;
  auto& [values, unfinished] = found->second;
  if (unfinished.erase(member) == 0 || !unfinished.empty()) return;
  for (const auto& [key, value] : values) stored_bytes_ -= cost_of(scope, key, value);
  scopes_.erase(found);
}

}  // namespace dtrain::store
