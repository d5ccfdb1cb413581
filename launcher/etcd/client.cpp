#include "launcher/etcd/client.h"

#include <algorithm>

#include <boost/beast/core/detail/base64.hpp>

#include "dtrain/text.h"
#include "runtime/ipc/fields.h"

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

std::string folder_of(const Rendezvous& rendezvous) {
  const std::string& prefix = rendezvous.etcd_tuning.prefix;
  return strf("{}/{}/", prefix.empty() ? "/dtrain" : prefix,
              rendezvous.job_id.empty() ? "none" : replace_all(rendezvous.job_id, "/", "%2F"));
}

}  // namespace

Client::Client(const Rendezvous& rendezvous, Duration patience)
    : endpoints_(rendezvous.etcd),
      folder_(folder_of(rendezvous)),
      patience_(patience),
      http_(tls_of(rendezvous.etcd_tuning)) {}

http::Request Client::request(const std::string& call, const Json& body) const {
  return {endpoint().host, endpoint().port.value_or(0), "/v3/" + call, to_text(body)};
}

Json Client::call(const std::string& name, const Json& body, std::string_view expected) {
  try {
    const std::string text = http_.post(request(name, body), patience_);
    Json reply = parse_shallow(text);
    if (reply.contains("result")) reply = Json(reply["result"]);
    if (reply.contains("header")) {
      revision_ = to_integer(text_in(reply["header"], "revision")).value_or(revision_);
      return reply;
    }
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
Client::Lease Client::grant(Duration time_to_live) {
  const auto seconds = std::chrono::ceil<std::chrono::seconds>(time_to_live).count();
  const Json reply = call("lease/grant", {{"TTL", seconds}});
  return {text_in(reply, "ID"),
          std::chrono::seconds(to_integer(text_in(reply, "TTL")).value_or(0))};
}

bool Client::keep_alive(const Lease& lease) {
  return to_integer(text_in(call("lease/keepalive", {{"ID", lease.id}}), "TTL")).value_or(0) > 0;
}

void Client::revoke(const Lease& lease) { call("lease/revoke", {{"ID", lease.id}}, "not found"); }

void Client::campaign(const Lease& lease, const std::string& value) {
  http_.post_and_hold(request(
      "election/campaign",
      {{"name", encode(folder_ + "coordinator")}, {"lease", lease.id}, {"value", encode(value)}}));
}

std::optional<Client::Leader> Client::leader() {
  revision_before_look_ = revision_;
  const Json reply =
      call("election/leader", {{"name", encode(folder_ + "coordinator")}}, "election: no leader");
  if (!reply.contains("kv")) return std::nullopt;
  return Leader{bytes_in(reply["kv"], "key"), bytes_in(reply["kv"], "value")};
}

role::Notice Client::read_notice() {
  const Json reply = call("kv/range", {{"key", encode(folder_ + "notice")}});
  const Json first = reply.value(Json::json_pointer("/kvs/0"), Json());
  return read_record<role::Notice>(parse_shallow(bytes_in(first, "value")))
      .value_or(role::Notice{});
}

void Client::post_notice(const std::string& guard, const role::Notice& notice, const Lease& lease) {
  const Json exists{{"key", encode(guard)},
                    {"target", "CREATE"},
                    {"result", "GREATER"},
                    {"create_revision", "0"}};
  const Json put{{"key", encode(folder_ + "notice")},
                 {"value", encode(to_text(json_of(notice)))},
                 {"lease", lease.id}};
  call("kv/txn", {{"compare", Json::array({exists})},
                  {"success", Json::array({Json{{"request_put", put}}})}});
}

void Client::wait(Time deadline, bool watches) {
  if (!watches) return http_.wait(deadline, std::nullopt);
  const Time began = Clock::now();
  std::string end = folder_;
  ++end.back();
  const Json range{{"key", encode(folder_)},
                   {"range_end", encode(end)},
                   {"start_revision", revision_before_look_ + 1}};
  http_.wait(deadline, request("watch", {{"create_request", range}}));
  // A watch that a proxy refuses, or a burst of changes, must not turn into a flood of calls.
  http_.wait(std::min(deadline, began + std::chrono::milliseconds(50)), std::nullopt);
}

}  // namespace dtrain::launch::etcd
