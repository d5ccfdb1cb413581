#include "launcher/etcd/election_thread.h"

#include "dtrain/random_id.h"

namespace dtrain::launch::etcd {
namespace {

Duration time_to_live(const Rendezvous& rendezvous) {
  return from_seconds(
      std::max(rendezvous.etcd_tuning.ttl.value_or(rendezvous.heartbeat_timeout), 1.0));
}

}  // namespace

ElectionThread::ElectionThread(const Rendezvous& rendezvous, OnNews on_news)
    : client_(rendezvous, role::Election::patience_for(time_to_live(rendezvous))),
      election_(client_, random_id(), time_to_live(rendezvous), from_seconds(rendezvous.last_call)),
      thread_([this, on_news = std::move(on_news)](const std::stop_token& stop) {
        run(stop, on_news);
      }) {}

void ElectionThread::post(std::function<void(role::Election&)> use) {
  const std::scoped_lock lock(mutex_);
  posted_.push_back(std::move(use));
  client_.wake();
}

void ElectionThread::catch_up() {
  const std::scoped_lock lock(mutex_);
  for (const auto& use : std::exchange(posted_, {})) use(election_);
}

void ElectionThread::run(const std::stop_token& stop, const OnNews& on_news) {
  const std::stop_callback wake(stop, [this] { client_.wake(); });
  for (; !stop.stop_requested(); catch_up()) {
    const role::Election::Turn turn = election_.take_turn();
    if (turn.news) on_news(*turn.news, client_.endpoint().host);
    client_.wait(turn.next, turn.watches);
  }
  catch_up();
  election_.leave();
}

}  // namespace dtrain::launch::etcd
