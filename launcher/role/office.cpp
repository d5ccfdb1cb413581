#include "launcher/role/office.h"

#include "dtrain/text.h"
#include "launcher/role/role.h"

namespace dtrain::launch::role {

void Office::open(Time now) { open(options_.handover ? &*options_.handover : nullptr, now); }

void Office::await_orphans(std::string run, Time until) {
  orphaned_run_ = std::move(run);
  opens_at_ = until;
  driver_.announce("");
}

void Office::open(const protocol::Handover* handover, Time now) {
  supervision_ = driver_.open(handover);
  supervisor_ = std::make_unique<Supervisor>(supervision_, now);
  phase_ = Phase::kOwnJob;
  handover != nullptr ? adopt(*handover) : driver_.announce(options_.instance);
  if (const auto& own = options_.own_node) {
    supervisor_->on_join(members_[own->id] = *own, now,
                         options_.handover ? &options_.handover->succession : nullptr);
  }
}

void Office::on_tick(Time now) {
  if (supervisor_) return supervisor_->on_tick(now);
  if (now < opens_at_) return;
  open(nullptr, now);
  consider_held_back(now);
}

void Office::on_hello(const Node& node, const protocol::Hello& hello, Time now) {
  if (phase_ == Phase::kOwnJob || phase_ == Phase::kAdopted) return consider(node, hello, now);
  if (phase_ == Phase::kAwaitingOrphans && hello.handover && !check_handover(hello, now) &&
      run_id_of({hello.handover->instance, "", hello.handover->run}) == orphaned_run_) {
    open(&*hello.handover, now);
    consider(node, hello, now);
    return consider_held_back(now);
  }
  held_back_[node.id] = {node, hello};
}

void Office::on_lost(NodeId node, const std::string& reason, Time now) {
  held_back_.erase(node);
  if (members_.erase(node) > 0) supervisor_->on_node_lost(node, reason, now);
}

// Those that know of a job come first, so that no attempt begins without them.
void Office::consider_held_back(Time now) {
  const auto waiting = std::exchange(held_back_, {});
  for (const bool knows_a_job : {true, false}) {
    for (const auto& [id, one] : waiting) {
      if (one.second.handover.has_value() == knows_a_job) on_hello(one.first, one.second, now);
    }
  }
}

void Office::consider(Node node, const protocol::Hello& hello, Time now) {
  if (const auto refusal = check_handover(hello, now)) return driver_.refuse(node.id, *refusal);
  if (is_of_another_job(hello) && (has_adopted() || supervisor_->has_started_an_attempt())) {
    driver_.say(
        strf("{} has come from an earlier start of this job, which goes on in place of this one",
             printable(node.host)));
    phase_ = Phase::kGivingWay;
    held_back_[node.id] = {node, hello};
    return supervisor_->give_way(now);
  }
  // A node that was merely cut off from this coordinator has nothing to hand over.
  const protocol::Handover* handover = hello.handover ? &*hello.handover : nullptr;
  if (handover != nullptr &&
      (handover->coordinator_id == options_.id || given_up_.contains(handover->instance)))
    handover = nullptr;
  if (handover != nullptr && !supervisor_->has_started_an_attempt()) {
    node.last_place = handover->place;
    adopt(*handover);
  }
  if (const auto refusal =
          supervisor_->on_join(node, now, handover != nullptr ? &handover->succession : nullptr))
    return driver_.refuse(node.id, *refusal);
  members_[node.id] = node;
  driver_.admit(node.id, hello);
}

bool Office::is_of_another_job(const protocol::Hello& hello) const {
  return hello.handover && hello.handover->instance != options_.instance &&
         !given_up_.contains(hello.handover->instance);
}

std::optional<std::string> Office::check_handover(const protocol::Hello& hello, Time now) const {
  if (!is_of_another_job(hello)) return std::nullopt;
  const std::string waits =
      "it waits for the coordinator of a job that is under way, and this one ";
  if (!options_.may_be_taken_over)
    return waits + "may not restart; give it the same --max-restarts";
  if (hello.identity.arguments_digest != options_.identity.arguments_digest)
    return waits + "runs another command";
  if (!supervisor_) return std::nullopt;
  if (supervisor_->is_ending()) return waits + "is ending";
  const protocol::Handover& handover = hello.handover.value();
  if (const RunReference run = driver_.run(); run.is_resumed && run.id != handover.run.id)
    return waits + "resumes another run";
  // Between two that are level, one that has outlived a coordinator is taken to be the older.
  const std::int64_t lead =
      supervisor_->state(now).progress() - handover.succession.state.progress();
  if (has_adopted() ? lead >= 0 : lead > 0 && supervisor_->has_started_an_attempt())
    return waits + "has begun another, which is further on";
  return std::nullopt;
}

void Office::adopt(const protocol::Handover& handover) {
  driver_.adopt(handover);
  if (std::exchange(phase_, Phase::kAdopted) == Phase::kAdopted) return;
  options_.instance = handover.instance;
  options_.run_id = handover.run_id;
  driver_.announce(options_.instance);
}

bool Office::advance(Time now) {
  if (phase_ != Phase::kGivingWay || !supervisor_->has_given_way()) return false;
  supervision_.first_attempt = supervisor_->first_live_attempt();
  supervisor_ = std::make_unique<Supervisor>(supervision_, now);
  supervisor_->on_mirror_ready({}, now);
  given_up_.insert(options_.instance);
  phase_ = Phase::kOwnJob;
  for (const auto& member : members_) supervisor_->add(member.second, now);
  consider_held_back(now);
  supervisor_->on_tick(now);
  return true;
}

protocol::JobNews Office::news(Time now) const {
  return {options_.instance, options_.run_id, driver_.run(), supervisor_->state(now)};
}

std::optional<protocol::Handover> Office::hand_over(const std::string& reason, Time now) const {
  if (!supervisor_) return std::nullopt;
  const auto [instance, run_id, run, state] = news(now);
  if (state.takeover == JobState::Takeover::kNone) return std::nullopt;
  const Succession succession{state, options_.host,        reason,
                              0,     /*saw_it_end=*/false, /*was_coordinator=*/true};
  return protocol::Handover{instance, run_id, run, options_.id, succession, 0};
}

}  // namespace dtrain::launch::role
