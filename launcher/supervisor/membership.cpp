#include "launcher/supervisor/membership.h"

#include "dtrain/text.h"

namespace dtrain::launch {
namespace {

using namespace std::chrono_literals;

// While nodes are missing, say so soon after a change, and now and then.
constexpr Duration kTellAfterChange = 1s;
constexpr Duration kTellAgain = 30s;
// The nodes of a job that has lost its coordinator call its address far more often than this.
constexpr Duration kTimeToReturn = 300ms;

}  // namespace

Membership::Membership(MembershipOptions options, Actions& actions, Time now)
    : options_(std::move(options)),
      actions_(actions),
      roster_(options_.min_nodes, options_.max_nodes, options_.expected) {
  begin_gathering(now);
}

std::optional<std::string> Membership::add(const Node& node, Time now) {
  if (options_.max_nodes == 1 && options_.expected.empty() && roster_.size() == 1)
    return "the job already has its 1 node";
  if (auto refusal = roster_.add(node)) return refusal;
  last_join_ = now;
  tell_at_ = std::min(tell_at_, now + kTellAfterChange);
  return std::nullopt;
}

std::optional<Node> Membership::remove(NodeId node, Time now) {
  tell_at_ = now + kTellAfterChange;
  return roster_.remove(node);
}

bool Membership::on_return(const Succession& succession, LeaseTerms terms, Time now) {
  if (!adoption_)
    adoption_.emplace(terms, options_.authority == Authority::Basis::kElection, gathers_since_);
  for (const std::string& name : succession.state.left_out) roster_.leave_out(name);
  return adoption_->on_return(succession, now);
}

void Membership::begin_attempt(const std::vector<Node>& nodes) {
  has_started_ = true;
  roster_.note_places(line_up_ = nodes);
}

void Membership::begin_gathering(Time now, Duration backoff) {
  gathers_since_ = now;
  not_before_ = now + backoff;
  tell_at_ = now + kTellAfterChange;
}

int Membership::nodes_needed() const {
  return std::max(options_.min_nodes,
                  has_started_ ? 0 : static_cast<int>(options_.expected.size()));
}

bool Membership::has_enough() const {
  return roster_.size() >= nodes_needed() && (has_started_ || roster_.has_all_expected());
}

// Hosts that are being started have a time limit each, which gives the better explanation.
Time Membership::gathering_ends_at() const {
  return !has_started_ && !options_.expected.empty() ? kNever
                                                     : gathers_since_ + options_.join_timeout;
}

Time Membership::start_time() const {
  bool more_may_come = roster_.size() < options_.max_nodes && options_.expected.empty();
  Time earliest = not_before_;
  if (!has_started_ && adoption_) {
    more_may_come = !adoption_->have_all_returned() || adoption_->is_out_of_date() ||
                    (more_may_come && !adoption_->has_begun());
    earliest = adoption_->safe_from();
  } else if (!has_started_ && options_.authority == Authority::Basis::kLoyalty) {
    earliest = gathers_since_ + kTimeToReturn;
  }
  return more_may_come ? std::max(earliest, last_join_ + options_.last_call) : earliest;
}

std::optional<std::string> Membership::keep_waiting(Time now) {
  if (has_enough()) return std::nullopt;
  const auto who = [this] { return roster_.describe(nodes_needed()); };
  if (has_started_ && !options_.nodes_can_return) return "too few nodes are left: " + who();
  if (now >= gathering_ends_at())
    return strf("after {}, only {}", format_seconds(to_seconds(options_.join_timeout)), who());
  if (now >= tell_at_) {
    tell_at_ = now + kTellAgain;
    actions_.emplace_back(Say{"waiting: " + who(), /*to_all_nodes=*/true});
  }
  return std::nullopt;
}

Time Membership::deadline() const {
  return has_enough() ? start_time() : std::min(tell_at_, gathering_ends_at());
}

std::optional<std::string> Membership::judge_host(const Failure& failure, bool is_last_try) {
  strikes_.note(failure, line_up_);
  const std::string& name = strikes_.name();
  if (!strikes_.is_out(is_last_try) || !roster_.can_do_without(name) || !roster_.leave_out(name))
    return std::nullopt;
  actions_.emplace_back(Say{strf("leaving out {}, which was the root cause {} times in a row",
                                 printable(name), strikes_.count()),
                            /*to_all_nodes=*/true});
  return name;
}

}  // namespace dtrain::launch
