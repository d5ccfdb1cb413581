#pragma once

#include "launcher/http/client.h"
#include "launcher/role/election.h"
#include "tests/unit/simulation/machine.h"

namespace dtrain::launch::simulation {

/// Leases that run out, candidates in the order of their coming, and watches.
struct EtcdServer {
  struct Candidate {
    std::string lease;
    std::string value;
  };

  void renew(const role::Etcd::Lease& lease) {
    const Time end = leases[lease.id] = world.now + lease.time_to_live;
    if (lease.time_to_live >= 1h) return;
    world.at(end, [this, id = lease.id] {
      if (leases.contains(id) && leases[id] <= world.now) revoke(id);
    });
  }

  void revoke(const std::string& id) {
    leases.erase(id);
    if (std::erase_if(candidates, [&](const Candidate& one) { return one.lease == id; }) > 0)
      change();
  }

  void change() {
    for (const Event& watcher : std::exchange(watchers, {})) watcher();
  }

  World& world;
  int grants = 0;
  std::map<std::string, Time> leases;
  std::vector<Candidate> candidates;
  role::Notice notice;
  std::vector<Event> watchers;
};

class EtcdClient final : public role::Etcd {
 public:
  EtcdClient(EtcdServer& server, Machine& machine) : server_(server), machine_(machine) {}

  Time now() const override { return machine_.world.now; }

  Lease grant(Duration time_to_live) override {
    Lease lease{std::to_string(++reach().grants), time_to_live};
    server_.renew(lease);
    return lease;
  }

  bool keep_alive(const Lease& lease) override {
    if (reach().leases.contains(lease.id)) server_.renew(lease);
    return server_.leases.contains(lease.id);
  }

  void revoke(const Lease& lease) override { reach().revoke(lease.id); }

  void campaign(const Lease& lease, const std::string& value) override {
    // Other nodes get in between a look and a campaign.
    machine_.after(machine_.world.within(20ms), [this, lease, value] {
      if (!machine_.is_in_touch() || !server_.leases.contains(lease.id)) return;
      server_.candidates.push_back({lease.id, value});
      server_.change();
    });
  }

  void withdraw() override {}

  std::optional<Leader> leader() override {
    if (reach().candidates.empty()) return std::nullopt;
    return Leader{server_.candidates[0].lease, server_.candidates[0].value};
  }

  role::Notice read_notice() override { return reach().notice; }

  void post_notice(const std::string& guard, const role::Notice& notice,
                   const Lease& /*lease*/) override {
    if (!reach().leases.contains(guard)) return;
    server_.notice = notice;
    server_.change();
  }

 private:
  EtcdServer& reach() {
    if (!machine_.is_in_touch()) throw http::Error("no answer", /*is_tls=*/false);
    return server_;
  }

  EtcdServer& server_;
  Machine& machine_;
};

}  // namespace dtrain::launch::simulation
