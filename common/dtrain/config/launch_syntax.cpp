#include "dtrain/config/launch_syntax.h"

#include <algorithm>
#include <csignal>

#include "dtrain/config/field.h"
#include "dtrain/config/scalar.h"
#include "dtrain/error.h"
#include "dtrain/signals.h"
#include "dtrain/text.h"

namespace dtrain::config {
namespace {

std::optional<int> integer_between(std::string_view text, int min, int max) {
  const auto value = to_integer(trim(text));
  return value && *value >= min && *value <= max ? std::optional(static_cast<int>(*value))
                                                 : std::nullopt;
}

}  // namespace

NodeRange parse_node_range(const std::string& text) {
  constexpr int kMostNodes = 1 << 20;
  const std::size_t colon = text.find(':');
  const auto min = integer_between(text.substr(0, colon), 1, kMostNodes);
  const auto max =
      colon == std::string::npos ? min : integer_between(text.substr(colon + 1), 1, kMostNodes);
  if (!min || !max || *min > *max) reject("N or MIN:MAX, with MIN from 1 to MAX", text);
  return {*min, *max};
}

Endpoint parse_endpoint(const std::string& text) {
  Endpoint endpoint{std::string(trim(text))};
  std::string& host = endpoint.host;
  const std::size_t colon = host.rfind(':');
  const bool is_bare_v6 = !host.starts_with('[') && colon != host.find(':');
  bool is_valid = true;
  if (colon != std::string::npos && !is_bare_v6 && !host.ends_with(']')) {
    endpoint.port = integer_between(host.substr(colon + 1), 0, 65535);
    is_valid = endpoint.port.has_value();
    host.resize(colon);
  }
  if (host.starts_with('[') && host.ends_with(']')) host = host.substr(1, host.size() - 2);
  if (!is_valid || host.empty() || host.find_first_of("[]/, ") != std::string::npos) {
    reject("HOST, HOST:PORT or [IPV6]:PORT", text);
  }
  return endpoint;
}

std::vector<Endpoint> parse_endpoints(const std::string& text) {
  std::vector<Endpoint> endpoints;
  std::ranges::transform(split(text, ','), std::back_inserter(endpoints), parse_endpoint);
  return endpoints;
}

int StreamChoice::of(int local_rank) const {
  const auto found = by_local_rank.find(local_rank);
  return found == by_local_rank.end() ? for_all : found->second;
}

bool StreamChoice::is_empty() const {
  return for_all == 0 &&
         std::ranges::all_of(by_local_rank, [](const auto& entry) { return entry.second == 0; });
}

StreamChoice parse_stream_choice(const std::string& text) {
  const std::string type =
      "0 (neither), 1 (stdout), 2 (stderr), 3 (both), or by local rank as in 0:1,1:3";
  if (const auto streams = integer_between(text, 0, 3)) return {.for_all = *streams};
  StreamChoice choice;
  for (const std::string& entry : split(text, ',')) {
    const auto parts = split(entry, ':');
    if (parts.size() != 2) reject(type, text);
    const auto rank = integer_between(parts[0], 0, 1 << 20);
    const auto streams = integer_between(parts[1], 0, 3);
    if (!rank || !streams) reject(type, text);
    choice.by_local_rank[*rank] = *streams;
  }
  return choice;
}

int parse_signal(const std::string& text) {
  const int signal = signal_number(text).value_or(SIGKILL);
  if (signal == SIGKILL || signal == SIGSTOP || signal == SIGCHLD) {
    reject("signals that can be handled, such as SIGTERM,SIGUSR1", text);
  }
  return signal;
}

RendezvousTuning parse_rendezvous_tuning(const std::string& text) {
  RendezvousTuning tuning;
  std::optional<double> interval;
  std::optional<double> misses;
  std::optional<double> unneeded;  // we do not poll the store, and closing does not wait
  const std::map<std::string, std::optional<double>*> numbers{
      {"timeout", &tuning.join_timeout},
      {"join_timeout", &tuning.join_timeout},
      {"last_call_timeout", &tuning.last_call_timeout},
      {"heartbeat_timeout", &tuning.heartbeat_timeout},
      {"keep_alive_interval", &interval},
      {"keep_alive_max_attempt", &misses},
      {"read_timeout", &unneeded},
      {"close_timeout", &unneeded},
      {"ttl", &tuning.etcd.ttl}};
  // torchrun's two back ends for etcd name the files differently.
  const std::map<std::string, std::string*> words{
      {"etcd_prefix", &tuning.etcd.prefix},        {"protocol", &tuning.etcd.protocol},
      {"ca_cert", &tuning.etcd.ca_cert},           {"cacert", &tuning.etcd.ca_cert},
      {"ssl_cert", &tuning.etcd.ssl_cert},         {"cert", &tuning.etcd.ssl_cert},
      {"ssl_cert_key", &tuning.etcd.ssl_cert_key}, {"key", &tuning.etcd.ssl_cert_key}};
  for (const std::string& entry : split(text, ',')) {
    const std::size_t equals = entry.find('=');
    if (equals == std::string::npos) reject("a list of key=value", text);
    const std::string key(trim(entry.substr(0, equals)));
    const std::string value(trim(entry.substr(equals + 1)));
    if (const auto number = numbers.find(key); number != numbers.end()) {
      const double seconds = parse_number(value).value_or(-1);
      if (seconds < 0 || seconds > 1e7) reject(strf("{}=NUMBER", key), entry);
      *number->second = seconds;
    } else if (const auto word = words.find(key); word != words.end()) {
      *word->second = key == "protocol" ? to_lower(value) : value;
      if (key == "protocol" && *word->second != "http" && *word->second != "https")
        reject("protocol=http or protocol=https", entry);
    } else if (key == "is_host") {
      tuning.is_host = parse_boolean(value);
      if (!tuning.is_host) reject("is_host=true or is_host=false", entry);
    } else if (key != "store_type" || value != "tcp") {
      throw InputError(
          strf("has {}, which dtrain cannot honour; it knows join_timeout, last_call_timeout, "
               "heartbeat_timeout and is_host, and for etcd ttl, etcd_prefix, protocol, ca_cert, "
               "ssl_cert and ssl_cert_key",
               in_quotes(entry)));
    }
  }
  // torchrun gives up on a node after 3 missed beats, 5 s apart.
  if (interval || misses) tuning.heartbeat_timeout = interval.value_or(5) * misses.value_or(3);
  return tuning;
}

}  // namespace dtrain::config
