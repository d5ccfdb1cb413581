#include "launcher/etcd/client.h"

#include <algorithm>

#include <boost/beast/core/detail/base64.hpp>
#include <nlohmann/json.hpp>

#include "dtrain/text.h"

namespace dtrain::launch::etcd {
namespace {

namespace base64 = boost::beast::detail::base64;

std::string encode(const std::string& bytes) {
  std::string text(base64::encoded_size(bytes.size()), '\0');
  text.resize(base64::encode(text.data(), bytes.data(), bytes.size()));
  return text;
}

std::string text_in(const Json& object, const char* field) {
  return object.contains(field) && object[field].is_string() ? object[field].get<std::string>()
                                                             : "";
}

std::string bytes_in(const Json& object, const char* field) {
  const std::string text = text_in(object, field);
  std::string bytes(text.size(), '\0');
  bytes.resize(base64::decode(bytes.data(), text.data(), text.size()).first);
  return bytes;
}

std::optional<http::Tls> tls_of(const config::EtcdTuning& tuning) {
  if (tuning.protocol != "https") return std::nullopt;
  return http::Tls{tuning.ca_cert, tuning.ssl_cert, tuning.ssl_cert_key};
}

}  // namespace

Client::Client(const Rendezvous& rendezvous, Duration patience)
    : endpoints_(rendezvous.etcd), patience_(patience), http_(tls_of(rendezvous.etcd_tuning)) {}

http::Request Client::request(const std::string& call, const Json& body) const {
  return {endpoint().host, endpoint().port.value_or(0), "/v3/" + call, to_text(body)};
}

Json Client::call(const std::string& name, const Json& body, std::string_view expected) {
  try {
    const std::string text = http_.post(request(name, body), patience_);
    Json reply = parse_shallow(text);
    if (reply.contains("result")) reply = Json(reply["result"]);
    if (reply.contains("header")) return reply;
    if (!expected.empty() && contains(text, expected)) return {};
    const std::string message = text_in(reply, "message");
    throw http::Error(message.empty() ? "it does not answer as etcd 3.4 or later does, but " +
                                            in_quotes(std::string(trim(text.substr(0, 100))))
                                      : printable(message),
                      /*is_tls=*/false);
  } catch (const http::Error& error) {
    const std::string where =
        strf("etcd at {} port {}", printable(endpoint().host), endpoint().port.value_or(0));
    std::ranges::rotate(endpoints_, endpoints_.begin() + 1);
    throw http::Error(strf("{}: {}", where, error.what()), error.is_tls());
  }
}

// The gateway writes 64-bit numbers as text, and leaves out those that are 0.
Lease Client::grant(Duration time_to_live) {
  const auto seconds = std::chrono::ceil<std::chrono::seconds>(time_to_live).count();
  const Json reply = call("lease/grant", {{"TTL", seconds}});
  return {text_in(reply, "ID"),
          std::chrono::seconds(to_integer(text_in(reply, "TTL")).value_or(0))};
}

bool Client::keep_alive(const Lease& lease) {
  return to_integer(text_in(call("lease/keepalive", {{"ID", lease.id}}), "TTL")).value_or(0) > 0;
}

void Client::revoke(const Lease& lease) { call("lease/revoke", {{"ID", lease.id}}, "not found"); }

void Client::campaign(const std::string& election, const Lease& lease, const std::string& value) {
  http_.post_and_hold(
      request("election/campaign",
              {{"name", encode(election)}, {"lease", lease.id}, {"value", encode(value)}}));
}

std::optional<Entry> Client::leader(const std::string& election) {
  const Json reply = call("election/leader", {{"name", encode(election)}}, "election: no leader");
  if (!reply.contains("kv")) return std::nullopt;
  return Entry{bytes_in(reply["kv"], "key"), bytes_in(reply["kv"], "value")};
}

std::optional<std::string> Client::get(const std::string& key) {
  const Json reply = call("kv/range", {{"key", encode(key)}});
  if (!reply.contains("kvs") || !reply["kvs"].is_array() || reply["kvs"].empty())
    return std::nullopt;
  return bytes_in(reply["kvs"][0], "value");
}

void Client::put_if(const std::string& guard, const Entry& entry, const Lease& lease) {
  const Json exists{{"key", encode(guard)},
                    {"target", "CREATE"},
                    {"result", "GREATER"},
                    {"create_revision", "0"}};
  const Json put{{"key", encode(entry.key)}, {"value", encode(entry.value)}, {"lease", lease.id}};
  call("kv/txn", {{"compare", Json::array({exists})},
                  {"success", Json::array({Json{{"request_put", put}}})}});
}

}  // namespace dtrain::launch::etcd
