#pragma once

#include "dtrain/json.h"
#include "launcher/http/client.h"
#include "launcher/plan/rendezvous.h"
#include "launcher/role/election.h"

namespace dtrain::launch::etcd {

/// Speaks etcd's v3 API through its JSON gateway. After a failure, the next call goes to the next
/// of etcd's addresses.
class Client final : public role::Etcd {
 public:
  /// Throws InputError if a certificate is of no use.
  Client(const Rendezvous& rendezvous, Duration patience);

  Time now() const override { return Clock::now(); }
  Lease grant(Duration time_to_live) override;
  bool keep_alive(const Lease& lease) override;
  void revoke(const Lease& lease) override;
  void campaign(const Lease& lease, const std::string& value) override;
  void withdraw() override { http_.hang_up(); }
  std::optional<Leader> leader() override;
  role::Notice read_notice() override;
  void post_notice(const std::string& guard, const role::Notice& notice,
                   const Lease& lease) override;

  /// Returns at `deadline`, or on `wake`. If it `watches`, it also returns once the job's keys have
  /// changed since the last call of `leader`.
  void wait(Time deadline, bool watches);
  /// Any thread may call this.
  void wake() { http_.wake(); }

  /// Of the address in use.
  const config::Endpoint& endpoint() const { return endpoints_.front(); }

 private:
  http::Request request(const std::string& call, const Json& body) const;
  /// An error that contains `expected` is an answer, and gives null.
  Json call(const std::string& name, const Json& body, std::string_view expected = {});

  std::vector<config::Endpoint> endpoints_;
  std::string folder_;
  Duration patience_;
  http::Client http_;
  std::int64_t revision_ = 0;
  std::int64_t revision_before_look_ = 0;
};

}  // namespace dtrain::launch::etcd
