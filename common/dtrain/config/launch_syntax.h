#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

// The small languages inside launch options. Each parser throws InputError with a message that
// follows the option's name, so it serves to check a value as well as to read it.
namespace dtrain::config {

struct NodeRange {
  int min = 1;
  int max = 1;
};

/// `N` or `MIN:MAX`.
NodeRange parse_node_range(const std::string& text);

struct Endpoint {
  std::string host;
  std::optional<std::uint16_t> port;
};

/// `host`, `host:port` or `[v6]:port`.
Endpoint parse_endpoint(const std::string& text);
/// One or more of those, with commas.
std::vector<Endpoint> parse_endpoints(const std::string& text);

/// Which streams of which ranks --redirects or --tee applies to.
struct StreamChoice {
  static constexpr int kStdout = 1;
  static constexpr int kStderr = 2;

  int for_all = 0;
  std::map<int, int> by_local_rank;

  int of(int local_rank) const;
  bool is_empty() const;
};

/// `3`, or `0:1,1:3` by local rank.
StreamChoice parse_stream_choice(const std::string& text);

/// A signal that can be handled.
int parse_signal(const std::string& text);

/// How etcd is reached. The last three are files.
struct EtcdTuning {
  std::optional<double> ttl;
  std::string prefix;
  std::string protocol;
  std::string ca_cert;
  std::string ssl_cert;
  std::string ssl_cert_key;

  bool operator==(const EtcdTuning&) const = default;
};

/// What --rdzv-conf can set.
struct RendezvousTuning {
  std::optional<double> join_timeout;
  std::optional<double> last_call_timeout;
  std::optional<double> heartbeat_timeout;
  std::optional<bool> is_host;
  EtcdTuning etcd;
};

/// `key=value,...` with torchrun's keys.
RendezvousTuning parse_rendezvous_tuning(const std::string& text);

}  // namespace dtrain::config
