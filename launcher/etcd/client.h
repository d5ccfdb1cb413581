#pragma once

#include "dtrain/json.h"
#include "launcher/http/client.h"
#include "launcher/plan/rendezvous.h"

namespace dtrain::launch::etcd {

struct Lease {
  std::string id;
  Duration time_to_live{};
};

struct Entry {
  std::string key;
  std::string value;
};

/// The few calls of etcd's v3 API that an election needs, through its JSON gateway. They block, and
/// throw http::Error. After a failure, the next call goes to the next of etcd's addresses.
class Client {
 public:
  /// Throws InputError if a certificate is of no use.
  Client(const Rendezvous& rendezvous, Duration patience);

  Lease grant(Duration time_to_live);
  /// Returns false if the lease has expired.
  bool keep_alive(const Lease& lease);
  void revoke(const Lease& lease);

  /// Stands in the election until `withdraw`. `leader` tells the result.
  void campaign(const std::string& election, const Lease& lease, const std::string& value);
  void withdraw() { http_.hang_up(); }
  std::optional<Entry> leader(const std::string& election);

  std::optional<std::string> get(const std::string& key);
  /// Does nothing unless the key `guard` exists.
  void put_if(const std::string& guard, const Entry& entry, const Lease& lease);

  /// Of the address in use.
  const config::Endpoint& endpoint() const { return endpoints_.front(); }

 private:
  http::Request request(const std::string& call, const Json& body) const;
  /// An error that contains `expected` is an answer, and gives null.
  Json call(const std::string& name, const Json& body, std::string_view expected = {});

  std::vector<config::Endpoint> endpoints_;
  Duration patience_;
  http::Client http_;
};

}  // namespace dtrain::launch::etcd
