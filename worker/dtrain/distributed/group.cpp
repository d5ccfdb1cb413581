#include "dtrain/distributed/group.h"

#include <algorithm>
#include <atomic>
#include <map>
#include <mutex>
#include <numeric>
#include <set>

#include <torch/csrc/distributed/c10d/HashStore.hpp>
#include <torch/csrc/distributed/c10d/PrefixStore.hpp>
#include <torch/csrc/distributed/c10d/TCPStore.hpp>

#include "dtrain/distributed/backend.h"
#include "dtrain/error.h"
#include "dtrain/log/logger.h"
#include "dtrain/text.h"

namespace dtrain {
namespace {

c10::intrusive_ptr<c10d::Store> connect_store(const RankEnvironment& self,
                                              std::chrono::milliseconds timeout) {
  if (self.world_size == 1) return c10::make_intrusive<c10d::HashStore>();
  auto store = c10::make_intrusive<c10d::TCPStore>(
      self.master_addr,
      c10d::TCPStoreOptions{.port = self.master_port,
                            .isServer = self.rank == 0 && !self.launcher_hosts_store,
                            .waitWorkers = false,
                            .timeout = timeout,
                            .multiTenant = true});
  // torchrun keeps its store across restarts, and a program may join more than once. Either way
  // an earlier group's addresses must not be found.
  static std::atomic<int> joins = 0;
  return c10::make_intrusive<c10d::PrefixStore>(strf("dtrain/{}/{}", self.attempt, joins++), store);
}

std::atomic<const Group*> current_world = nullptr;

}  // namespace

struct Group::State {
  State(detail::BackendRequest asked, const detail::BackendChoice& chosen)
      : request(std::move(asked)),
        choice(chosen),
        process_group(
            c10::make_intrusive<c10d::ProcessGroup>(request.store, request.rank, request.size())) {
    process_group->setDefaultBackend(choice.type);
    // The newer NCCL back end connects when it is bound to a device, which setBackend passes on.
    if (choice.device.is_cuda()) process_group->setBoundDeviceId(choice.device);
    process_group->setBackend(choice.device.type(), choice.type, choice.connect(request));
  }

  ~State() {
    // After a failure the others may never come, and the communicator is rather aborted.
    if (std::uncaught_exceptions() > 0) return;
    try {
      shut_down();
    } catch (const std::exception& error) {
      log_warning("a process group did not shut down: ", error.what());
    }
  }

  // NCCL would otherwise abort its communicator, and with it a collective that is still running.
  void shut_down() {
    if (choice.device.is_cuda() && !std::exchange(is_shut_down, true)) process_group->shutdown();
  }

  std::shared_ptr<State> parent;  // first, so that a group ends after its subgroups
  bool is_shut_down = false;
  detail::BackendRequest request;
  detail::BackendChoice choice;
  c10::intrusive_ptr<c10d::ProcessGroup> process_group;
  std::mutex mutex;
  std::map<std::vector<int>, int> subgroups_made;
};

Group Group::from_environment(const GroupOptions& options) {
  const RankEnvironment self = RankEnvironment::from(current_environment());
  detail::BackendRequest request{.self = self,
                                 .rank = self.rank,
                                 .job_ranks = std::vector<int>(self.world_size),
                                 .timeout = options.timeout};
  std::iota(request.job_ranks.begin(), request.job_ranks.end(), 0);
  detail::check_available(options.backend, self);
  request.store = connect_store(self, options.timeout);
  const detail::BackendChoice choice = detail::choose_backend(options.backend, request);
  request.device = choice.device;
  return Group(std::make_shared<State>(request, choice));
}

Group Group::alone(c10::Device device) {
  const detail::BackendRequest request{.store = c10::make_intrusive<c10d::HashStore>(),
                                       .job_ranks = {0},
                                       .device = device,
                                       .timeout = GroupOptions{}.timeout};
  return Group(std::make_shared<State>(request, detail::backend_for(device)));
}

int Group::rank() const { return state_->request.rank; }
int Group::size() const { return state_->request.size(); }
int Group::job_rank() const { return state_->request.self.rank; }
int Group::local_rank() const { return state_->request.self.local_rank; }
int Group::local_size() const { return state_->request.self.local_world_size; }
int Group::node_rank() const { return state_->request.self.node_rank; }
int Group::node_count() const { return state_->request.self.node_count; }
std::chrono::milliseconds Group::timeout() const { return state_->request.timeout; }
c10::Device Group::device() const { return state_->choice.device; }

std::string Group::backend_name() const {
  return process_group()->getDefaultBackend()->getBackendName();
}

const c10::intrusive_ptr<c10d::ProcessGroup>& Group::process_group() const {
  return state_->process_group;
}

Group Group::subgroup(const std::vector<int>& ranks,
                      std::optional<std::chrono::milliseconds> timeout) const {
  const std::set<int> distinct(ranks.begin(), ranks.end());
  const std::string listed = c10::Join(",", ranks);
  if (!distinct.contains(rank()) || distinct.size() < ranks.size() || *distinct.begin() < 0 ||
      *distinct.rbegin() >= size()) {
    throw InputError(
        strf("rank {} cannot form the subgroup {{{}}}: it must list the caller, and "
             "only ranks below {}, each once",
             rank(), listed, size()));
  }
  detail::BackendRequest request = state_->request;
  request.rank = static_cast<int>(std::ranges::find(ranks, rank()) - ranks.begin());
  request.timeout = timeout.value_or(request.timeout);
  request.job_ranks.clear();
  for (const int member : ranks) request.job_ranks.push_back(state_->request.job_ranks[member]);
  {
    const std::scoped_lock lock(state_->mutex);
    request.store = c10::make_intrusive<c10d::PrefixStore>(
        strf("{}/{}", listed, state_->subgroups_made[ranks]++), request.store);
  }
  auto made = std::make_shared<State>(request, state_->choice);
  made->parent = state_;
  return Group(std::move(made));
}

void Group::shut_down() const { state_->shut_down(); }

Group Group::split(std::int64_t colour) const {
  const std::vector<std::int64_t> colours = all_gather(colour);
  std::vector<int> ranks;
  for (int member = 0; member < size(); ++member) {
    if (colours[member] == colour) ranks.push_back(member);
  }
  return subgroup(ranks);
}

const Group& world() {
  static std::mutex joining;
  const std::scoped_lock lock(joining);
  return current_world != nullptr ? *current_world : detail::set_world(Group::from_environment());
}

// It is never closed: that would wait for collectives, at exit, when LibTorch is half gone.
const Group& detail::set_world(Group group) {
  return *(current_world = new Group(std::move(group)));
}

}  // namespace dtrain
