#include "launcher/job/member.h"

#include "dtrain/error.h"
#include "dtrain/overloaded.h"
#include "dtrain/text.h"
#include "launcher/role/role.h"
#include "runtime/ipc/wire.h"

namespace dtrain::launch {
namespace {

member::Core::Options core_options(const LocalNode& node, Member::Options options) {
  const Job& job = node.job;
  return {
      {protocol::identity_of(job.request), job.machine.host, job.ranks, job.rendezvous().node_rank,
       options.came_through_ssh, node.id, "", std::move(options.handover)},
      strf("{} port {}", printable(join(options.dial.hosts, " or ")), options.dial.port),
      from_seconds(job.rendezvous().heartbeat_timeout),
      /*tries_again=*/!job.rendezvous().etcd.empty(),
      Clock::now()};
}

}  // namespace

/// Connects member::Core to the coordinator, the lease and the clock, on the network thread.
class Member::Uplink {
 public:
  using ToMainLoop = std::function<void(member::Action, SocketEnds)>;

  Uplink(asio::io_context& io, const LocalNode& node, const Options& options, ToMainLoop pass_on)
      : core_(core_options(node, options)),
        lease_(node.lease),
        pass_on_(std::move(pass_on)),
        dialer_(io, options.dial, dialer_callbacks()),
        alarm_(io) {}

  template <class Event>
  void tell(const Event& event) {
    event(core_, Clock::now());
    for (member::Action& action : core_.take_actions()) {
      if (const auto* const message = std::get_if<protocol::ToCoordinator>(&action)) {
        dialer_.link().send(wire::encode(*message));
      } else if (const auto* const run = std::get_if<member::RunUntil>(&action)) {
        lease_.renew(run->deadline, run->first_attempt, run->terms);
      } else {
        pass_on_(std::move(action), ends_);
      }
    }
    alarm_.set(core_.deadline(), [this] { tell(std::mem_fn(&member::Core::on_tick)); });
  }

 private:
  Dialer::Callbacks dialer_callbacks() {
    return {.on_waiting =
                [this](const std::string& why) {
                  pass_on_(member::Say{strf("waiting for the coordinator at {}: {}",
                                            core_.coordinator(), why)},
                           ends_);
                },
            .on_ready =
                [this] {
                  ends_ = dialer_.link().ends();
                  tell([&](member::Core& core, Time now) {
                    core.on_connected(own_address_towards(ends_.peer), now);
                  });
                },
            .on_message =
                [this](std::string_view bytes) {
                  tell([&](member::Core& core, Time now) {
                    if (!core.on_message(wire::decode<protocol::ToAgent>(bytes), now))
                      throw wire::MalformedMessage();
                  });
                },
            .on_closed =
                [this](const Link::Closure& closure) {
                  tell([&](member::Core& core, Time now) {
                    core.on_closed(closure.reason, closure.is_final, now);
                  });
                }};
  }

  member::Core core_;
  const LeaseFeed& lease_;
  ToMainLoop pass_on_;
  SocketEnds ends_;
  Dialer dialer_;
  Alarm alarm_;
};

Member::Member(LocalNode& node, Options options, Callbacks callbacks)
    : node_(node),
      port_(options.dial.port),
      callbacks_(std::move(callbacks)),
      uplink_(node.network, node, options,
              relay_to(node.frontend.io(), lifetime_, std::bind_front(&Member::perform, this))) {}

Member::~Member() = default;

void Member::on_interrupt(int signal) {
  uplink_.post([signal](Uplink& uplink) {
    uplink.tell([&](member::Core& core, Time now) { core.on_interrupt(signal, now); });
  });
}

void Member::on_broken(const std::string& reason, int exit_code) {
  uplink_.post([reason, exit_code](Uplink& uplink) {
    uplink.tell([&](member::Core& core, Time now) { core.on_broken(reason, exit_code, now); });
  });
}

void Member::perform(const member::Action& action, const SocketEnds& ends) {
  std::optional<Agent>& agent = node_.agent;
  std::visit(
      Overloaded{[&](const NodeCommand& command) {
                   if (!agent || !admission_) return;  // it could not join
                   if (const auto* const start = std::get_if<StartRanks>(&command))
                     last_attempt_ = start->placement.attempt;
                   agent->execute(command);
                 },
                 [&](const CarryFile& order) {
                   node_.carrier.execute(
                       order, lifetime_.guard([this](const FileCarried& one) { on_report(one); }));
                 },
                 [&](const member::Join& joined) { join(joined.welcome, ends); },
                 [&](const member::ReleaseOutput&) { agent ? agent->release_output() : void(); },
                 [&](const member::Say& say) { node_.frontend.console().say(say.text); },
                 [&](const member::End& ended) { end(ended.verdict); },
                 [&](const member::Orphaned& orphaned) {
                   std::function(callbacks_.on_orphaned)(orphaned);
                 },
                 [](const auto&) {}},
      action);
}

void Member::join(const protocol::Welcome& welcome, const SocketEnds& ends) {
  node_.job.run_id = welcome.job.run_id;
  node_.job.run = welcome.job.run;
  node_.job.request.options.max_restarts = welcome.max_restarts;
  const bool is_new = !node_.agent;
  try {
    take_paths(welcome.job);
  } catch (const InputError& error) {
    return on_broken(error.what(), kExitBadInput);
  }
  admission_.emplace(
      is_new && node_.record && node_.record->earlier().exist && node_.job.options().resume,
      node_.job.kind == Job::Kind::kWorker);
  node_.give_ranks_own_config();
  node_.attach_agent({ends.peer, port_, ends.local},
                     {[this](const NodeReport& report) { on_report(report); },
                      [this](const std::string& reason) { on_broken(reason, EXIT_FAILURE); }});
  callbacks_.on_joined();
}

// The run directory is the coordinator's. This node has its own only where the user gave it
// another.
void Member::take_paths(const protocol::JobNews& news) {
  Job& job = node_.job;
  const RunReference& run = news.run;
  const fs::path& asked = job.options().run_dir;
  const bool has_own = run.directory.empty() || (!asked.empty() && asked != run.directory);
  run_id_ = role::run_id_of(news);
  if (node_.agent && node_.record) return node_.record->belong_to(run_id_);
  if (node_.agent && has_own) return;
  if (node_.agent && job.paths.run_dir == run.directory) return mark_hosts_directory(run);
  if (!has_own) {
    job.paths = guest_paths(job, run);
    return;
  }
  // After a reboot, the directory is the one that this node has had in this job.
  const bool rejoins = !job.options().resume && holds_idle_run(asked, run_id_);
  RunRecord& record = rejoins
                          ? node_.record.emplace(job, claim_to_take_over(asked), node_.speaker())
                          : node_.record.emplace(job, node_.speaker());
  job.paths = record.paths();
  if (rejoins || !record.earlier().exist) record.belong_to(run_id_);
}

void Member::on_report(const NodeReport& report) {
  std::optional<RunRecord>& record = node_.record;
  if (const auto* const started = std::get_if<RankStarted>(&report); started != nullptr && record) {
    record->append(
        Record{"worker_started",
               started->attempt,
               {{"rank", started->rank}, {"pid", started->pid}, {"host", node_.job.machine.host}}});
  }
  if (admission_.value().on_report(report) && record) record->belong_to(run_id_);
  uplink_.post([report](Uplink& uplink) {
    uplink.tell([&](member::Core& core, Time /*now*/) { core.on_report(report); });
  });
}

void Member::end(const Verdict& verdict) {
  if (verdict.is_refused && last_attempt_) remove_logs(node_.job.paths, *last_attempt_);
  callbacks_.on_end(verdict);
}

}  // namespace dtrain::launch
