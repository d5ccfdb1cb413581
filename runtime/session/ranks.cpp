#include "runtime/session/ranks.h"

#include <unistd.h>

#include <array>

#include "runtime/ipc/addresses.h"
#include "runtime/ipc/digest.h"
#include "runtime/rank/environment.h"
#include "runtime/session/claim.h"

namespace dtrain::runtime {
namespace {

ListeningAddress address_for(const AgentConnection& agent) {
  if (agent.channel) return {agent.address, agent.address};
  const Environment variables = current_environment();
  const std::string master = value_of(variables, "MASTER_ADDR");
  if (master == "localhost") return {"127.0.0.1", "127.0.0.1"};
  if (master.empty()) return {"", host_name()};
  const std::string own = own_address_towards(master);
  // A machine's own name often means loopback there, and something else to the others.
  if (own.empty() || (is_loopback(own) && !is_loopback(master))) return {"", master};
  return {own, own};
}

struct AnyRank {
  void merge(const AnyRank& other) { holds = holds || other.holds; }
  bool holds = false;
};

struct Names {
  void merge(const Names& other) { all.insert(other.all.begin(), other.all.end()); }
  std::map<std::string, bool> all;
};

struct Outcome {
  std::string result;
  std::optional<std::string> refusal;
};

}  // namespace

Ranks::Ranks(const Tree::Options& options, State& state)
    : state_(state),
      agent_(connect_to_agent()),
      address_(address_for(agent_)),
      tree_(options, address_,
            [this](const LostRank& loss) { tell_agent(channel::LostPeer{loss.is_silent}); }) {}

int Ranks::keeper() const { return agent_.channel ? agent_.process : ::getpid(); }

void Ranks::tell_agent(const channel::Request& request) {
  if (agent_.channel) agent_.channel->send(request);
}

bool Ranks::any(bool condition, std::string lines) {
  return agree("a save", Tree::Wait::kForDisks, AnyRank{condition}, std::move(lines),
               [](const AnyRank& all) { return all.holds; });
}

std::optional<std::set<std::string>> Ranks::unite(const std::set<std::string>& names) {
  Names own;
  for (const std::string& name : names) own.all[name] = true;
  const std::string digest = digest_of(wire::encode(own));
  if (!any(tree_.broadcast(digest) != digest)) return std::nullopt;
  std::set<std::string> united;
  for (const auto& name : agree("a restore", Tree::Wait::kForDisks, own, "", std::identity()).all)
    united.insert(name.first);
  return united;
}

std::string Ranks::on_rank_0(const std::function<std::string()>& action) {
  Outcome outcome;
  try {
    if (tree_.rank() == 0) outcome.result = action();
  } catch (const InputError& error) {
    outcome.refusal = error.what();
  }
  outcome = wire::decode<Outcome>(tree_.broadcast(wire::encode(outcome)));
  if (outcome.refusal) throw InputError(*outcome.refusal);
  return outcome.result;
}

void Ranks::remember(const fs::path& folder, const Owner& owner) {
  tell_agent(channel::Owners{{folder.native(), wire::encode(owner)}});
}

std::map<std::string, Owner> Ranks::recall() {
  channel::Owners own;
  if (agent_.channel && value_of(current_environment(), "LOCAL_RANK") == "0") {
    tell_agent(channel::Recall{});
    own = std::get<channel::Owners>(agent_.channel->receive(/*waits=*/true).value());
  }
  std::map<std::string, Owner> latest;
  for (const std::string& bytes : tree_.gather(wire::encode(own))) {
    for (const auto& [folder, encoded] : wire::decode<channel::Owners>(bytes)) {
      const auto owner = wire::decode<Owner>(encoded);
      Owner& known = latest.try_emplace(folder, owner).first->second;
      if (owner.launch.attempt > known.launch.attempt) known = owner;
    }
  }
  return latest;
}

void Ranks::report_refusal() { tell_agent(channel::Restored{false}); }

}  // namespace dtrain::runtime
