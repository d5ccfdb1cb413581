#include "runtime/snapshot/in_process.h"

#include <condition_variable>
#include <deque>
#include <mutex>

#include <nlohmann/json.hpp>

#include "runtime/snapshot/store.h"

namespace dtrain::runtime {
namespace {

class InProcessChannel final : public Channel {
 public:
  explicit InProcessChannel(std::function<void(const std::string&)> warn)
      : warn_(std::move(warn)),
        store_({.send = [this](int, const Json& message) { replies_.push_back(message); },
                .on_ready = [this](const SnapshotReady& ready) { save(ready.id); },
                .on_save_ended =
                    [this](const SaveEnded& ended) {
                      if (!ended.warning.empty()) warn_(ended.warning);
                    },
                .post =
                    [this](std::function<void()> action) {
                      const std::scoped_lock lock(mutex_);
                      posted_.push_back(std::move(action));
                      has_posted_.notify_one();
                    }}) {}

  void send(const Json& message) override { store_.on_message(0, message); }

  std::optional<Json> receive(bool waits) override {
    std::unique_lock lock(mutex_);
    if (waits && replies_.empty()) has_posted_.wait(lock, [this] { return !posted_.empty(); });
    const std::vector<std::function<void()>> actions = std::exchange(posted_, {});
    lock.unlock();
    for (const auto& action : actions) action();
    if (replies_.empty()) return std::nullopt;
    Json reply = std::move(replies_.front());
    replies_.pop_front();
    return reply;
  }

 private:
  // The ranks have agreed among themselves that all of them have this snapshot.
  void save(const SnapshotId& id) {
    store_.execute(CommitSnapshot{id});
    store_.execute(SaveSnapshot{id, id.number});
    store_.release(id);
  }

  std::function<void(const std::string&)> warn_;
  std::deque<Json> replies_;
  std::mutex mutex_;
  std::condition_variable has_posted_;
  std::vector<std::function<void()>> posted_;
  SnapshotStore store_;
};

bool is_loopback(const std::string& address) {
  return address.starts_with("127.") || address == "::1";
}

}  // namespace

std::unique_ptr<Channel> make_in_process_channel(std::function<void(const std::string&)> warn) {
  return std::make_unique<InProcessChannel>(std::move(warn));
}

Json choose_listening_address(const std::string& master_addr) {
  if (master_addr == "localhost") return {{"address", "127.0.0.1"}, {"host", "127.0.0.1"}};
  const std::string own = own_address_towards(master_addr);
  // A machine's own name often means loopback there, and something else to the others.
  if (own.empty() || (is_loopback(own) && !is_loopback(master_addr)))
    return {{"address", ""}, {"host", master_addr}};
  return {{"address", own}, {"host", own}};
}

}  // namespace dtrain::runtime
