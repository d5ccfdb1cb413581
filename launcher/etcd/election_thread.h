#pragma once

#include <functional>
#include <mutex>
#include <thread>

#include "launcher/etcd/client.h"

namespace dtrain::launch::etcd {

/// Runs a role::Election against etcd, whose calls block.
class ElectionThread {
 public:
  /// It is called on the election's thread, with the address of etcd that was used.
  using OnNews = std::function<void(role::ElectionNews, std::string etcd_host)>;

  /// Throws InputError.
  ElectionThread(const Rendezvous& rendezvous, OnNews on_news);

  /// Has that thread call `use`, and then take a turn.
  void post(std::function<void(role::Election&)> use);
  const std::atomic<Time>& elected_until() const { return election_.elected_until(); }

 private:
  void run(const std::stop_token& stop, const OnNews& on_news);
  void catch_up();

  Client client_;
  role::Election election_;
  std::mutex mutex_;
  std::vector<std::function<void(role::Election&)>> posted_;
  std::jthread thread_;
};

}  // namespace dtrain::launch::etcd
