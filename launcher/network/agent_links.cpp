#include "launcher/network/agent_links.h"

#include "dtrain/text.h"
#include "runtime/ipc/wire.h"

namespace dtrain::launch {

struct AgentLinks::Peer {
  enum class Stage { kNew, kHasAsked, kMember };

  Peer(asio::io_context& io, Duration timeout) : silence(timeout, Clock::now()), alarm(io) {}

  std::unique_ptr<Link> link;
  Silence silence;
  Alarm alarm;
  Stage stage = Stage::kNew;
  std::optional<protocol::Ping> last_ping;
};

AgentLinks::AgentLinks(asio::io_context& io, Options options, Callbacks callbacks)
    : io_(io),
      options_(std::move(options)),
      callbacks_(std::move(callbacks)),
      authority_(options_.terms, options_.basis),
      own_alarm_(io) {
  renew_own();
}

AgentLinks::~AgentLinks() = default;

void AgentLinks::accept(NodeId id, UniqueFd socket) {
  Peer& peer = *(peers_[id] = std::make_unique<Peer>(io_, options_.terms.timeout));
  peer.link = std::make_unique<Link>(
      io_, std::move(socket), Link::Side::kServer, options_.secret,
      Link::Callbacks{
          .on_ready =
              [this, id, &peer] {
                peer.silence.reset(Clock::now());
                watch_silence(id);
              },
          .on_message = [this, id](std::string_view bytes) { on_message(id, bytes); },
          .on_closed = [this, id](const Link::Closure& closure) { close(id, closure.reason); }});
}

void AgentLinks::admit(NodeId id, const protocol::Welcome& welcome) {
  if (!peers_.contains(id)) return;
  peers_.at(id)->stage = Peer::Stage::kMember;
  peers_.at(id)->silence.reset(Clock::now());
  authority_.on_echo(id, Clock::now());
  send(id, welcome);
}

void AgentLinks::send(NodeId id, const protocol::ToAgent& message) {
  if (!peers_.contains(id)) return;
  const auto* const command = std::get_if<NodeCommand>(&message);
  if (command != nullptr && std::holds_alternative<StartRanks>(*command)) authority_.on_started(id);
  peers_.at(id)->link->send(wire::encode(message));
}

void AgentLinks::send_to_members(const protocol::ToAgent& message) {
  const std::string bytes = wire::encode(message);
  for (const auto& [id, peer] : peers_) {
    if (peer->stage == Peer::Stage::kMember) peer->link->send(bytes);
  }
}

void AgentLinks::drop(NodeId id) {
  peers_.erase(id);
  authority_.on_gone(id);
}

void AgentLinks::close(NodeId id, const std::string& reason) {
  callbacks_.on_closed(id, peers_.at(id)->link->ends(), reason);
  drop(id);
}

// The nodes hear of it at once, since their leases may have been cut short for a lost node's sake.
void AgentLinks::allow_from(int attempt) {
  authority_.allow_from(attempt);
  for (const auto& peer : peers_) answer(*peer.second);
  renew_own();
}

void AgentLinks::on_message(NodeId id, std::string_view bytes) {
  auto message = wire::decode<protocol::ToCoordinator>(bytes);
  Peer& peer = *peers_.at(id);
  peer.silence.reset(Clock::now());
  const auto* const ping = std::get_if<protocol::Ping>(&message);
  // A node also pings while it waits for its welcome, which a busy main loop may delay.
  if (ping != nullptr && peer.stage == Peer::Stage::kHasAsked)
    return peer.link->send(wire::encode(protocol::ToAgent(protocol::Pong{ping->sent_at})));
  const bool is_hello = std::holds_alternative<protocol::Hello>(message);
  if (peer.stage != (is_hello ? Peer::Stage::kNew : Peer::Stage::kMember))
    throw wire::MalformedMessage();
  if (is_hello) peer.stage = Peer::Stage::kHasAsked;
  if (ping == nullptr) return callbacks_.on_message(id, peer.link->ends(), std::move(message));
  if (ping->echo != 0) authority_.on_echo(id, Time(Duration(ping->echo)));
  peer.last_ping = *ping;
  answer(peer);
}

void AgentLinks::answer(Peer& peer) {
  if (!peer.last_ping) return;
  const Time now = Clock::now();
  const protocol::Pong pong{peer.last_ping->sent_at, grant(now).count(), authority_.first_attempt(),
                            now.time_since_epoch().count()};
  peer.link->send(wire::encode(protocol::ToAgent(pong)));
}

Duration AgentLinks::grant(Time now) {
  if (options_.elected_until != nullptr) authority_.on_elected_until(*options_.elected_until);
  return authority_.grant(now);
}

void AgentLinks::watch_silence(NodeId id) {
  Peer& peer = *peers_.at(id);
  peer.alarm.set(peer.silence.deadline(), [this, id, &peer] {
    if (!peer.silence.is_too_long(Clock::now())) return watch_silence(id);
    close(id, strf("no heartbeat for {}; it is dead, frozen or cut off",
                   format_seconds(to_seconds(options_.terms.timeout))));
  });
}

void AgentLinks::renew_own() {
  if (!options_.renew_own) return;
  const Time now = Clock::now();
  options_.renew_own(now + grant(now), authority_.first_attempt());
  own_alarm_.set(now + options_.terms.ping_interval(), [this] { renew_own(); });
}

}  // namespace dtrain::launch
