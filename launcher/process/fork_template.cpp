#include "launcher/process/fork_template.h"

#include "launcher/process/spawn.h"
#include "runtime/descriptor_passing.h"
#include "runtime/wire.h"

namespace dtrain::launch {

TemplateProcess spawn_template(asio::io_context& io, const keeper::StartTemplate& start,
                               std::vector<UniqueFd> descriptors) {
  auto [ours, theirs] = make_socket_pair();
  descriptors.push_back(std::move(theirs));
  Environment environment = start.environment;
  environment[forking::kSocketVariable] = std::to_string(forking::kSocketNumber);
  return {
      spawn(io, {.command = start.command, .environment = environment, .descriptors = descriptors}),
      std::move(ours)};
}

ForkTemplate::ForkTemplate(asio::io_context& io, TemplateProcess process, Callbacks callbacks)
    : callbacks_(std::move(callbacks)), pid_(process.pid) {
  socket_.emplace(
      io, std::move(process.socket),
      [this](std::string_view message, const std::vector<UniqueFd>&) {
        on_reply(wire::decode<forking::Reply>(message));
      },
      [on_gone = callbacks_.on_gone] { on_gone("the template process ended"); });
}

void ForkTemplate::fork(PendingRank rank) {
  if (ready_) request(rank);
  pending_.push_back(std::move(rank));
}

// The template gets copies, because the rank must still be spawned if the template dies.
void ForkTemplate::request(const PendingRank& rank) {
  std::vector<UniqueFd> copies;
  copies.reserve(rank.descriptors.size());
  for (const UniqueFd& descriptor : rank.descriptors) copies.push_back(duplicate(descriptor.get()));
  socket_->send(wire::encode(rank.start.fork), std::move(copies));
}

void ForkTemplate::on_reply(const forking::Reply& reply) {
  if (const auto* const refused = std::get_if<forking::Refused>(&reply)) {
    return std::function(callbacks_.on_gone)(refused->reason);
  }
  if (const auto* const forked = std::get_if<forking::Forked>(&reply)) {
    if (!is_forking() || forked->pid <= 1) throw wire::MalformedMessage();
    const keeper::Start start = std::move(pending_.front().start);
    pending_.pop_front();
    return std::function(callbacks_.on_forked)(start, forked->pid);
  }
  ready_ = true;
  for (const PendingRank& rank : pending_) request(rank);
}

}  // namespace dtrain::launch
