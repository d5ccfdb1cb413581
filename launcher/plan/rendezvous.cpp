#include "launcher/plan/rendezvous.h"

#include "dtrain/config/scalar.h"
#include "dtrain/error.h"
#include "dtrain/text.h"
#include "launcher/plan/scheduler.h"

namespace dtrain::launch {
namespace {

constexpr std::uint16_t kStaticPort = 29500;
constexpr std::uint16_t kC10dPort = 29400;
constexpr std::uint16_t kEtcdPort = 2379;

// The same on every node, different for jobs that share a machine, and below the ephemeral ports.
std::uint16_t port_for(const std::string& job_id) {
  constexpr unsigned kFirst = 20000;
  constexpr unsigned kCount = 9001;
  unsigned hash = 0;
  for (const char c : job_id) hash = ((hash * 31) + static_cast<unsigned char>(c)) % kCount;
  return job_id.empty() ? kStaticPort : static_cast<std::uint16_t>(kFirst + hash);
}

config::Endpoint given_endpoint(const LaunchOptions& options) {
  if (options.uses_etcd()) return {"", options.master_port};
  if (contains(options.rdzv_endpoint, ","))
    throw InputError(
        "--rdzv-endpoint names several hosts, which is for --rdzv-backend etcd; give one");
  if (options.rdzv_endpoint.empty()) {
    return {options.master_addr.empty() ? "" : config::parse_endpoint(options.master_addr).host,
            options.master_port};
  }
  config::Endpoint endpoint = config::parse_endpoint(options.rdzv_endpoint);
  if (!endpoint.port) endpoint.port = options.rdzv_backend == "c10d" ? kC10dPort : kStaticPort;
  return endpoint;
}

void limit_slots(Host& host, const LaunchOptions& options) {
  const auto wanted = config::parse_integer(options.nproc_per_node);
  if (!wanted || host.slots.empty()) return;
  if (*wanted > std::ssize(host.slots)) {
    throw InputError(
        strf("--nproc-per-node is {}, but {} has {}; leave it out to use each host's slots",
             *wanted, host.name, count_of(std::ssize(host.slots), "slot")));
  }
  host.slots.resize(static_cast<std::size_t>(*wanted));
}

/// As horovodrun does, this fills the hosts in order and leaves out those that get no rank.
std::vector<Host> fill_hosts(std::vector<Host> hosts, std::int64_t world_size) {
  std::int64_t missing = world_size;
  for (Host& host : hosts) {
    if (host.slots.empty()) host.slots = {0};
    host.slots.resize(static_cast<std::size_t>(std::min(missing, std::ssize(host.slots))));
    missing -= std::ssize(host.slots);
  }
  if (missing > 0) {
    throw InputError(
        strf("--world-size (-np) is {}, but the hosts have {}; give more, as in host:8", world_size,
             count_of(world_size - missing, "slot")));
  }
  std::erase_if(hosts, [](const Host& host) { return host.slots.empty(); });
  return hosts;
}

void check_world_size(const LaunchOptions& options, const Rendezvous& rendezvous) {
  if (!options.world_size) return;
  const auto [min, max] = rendezvous.nodes;
  if (!options.nproc_per_node.empty())
    throw InputError(
        "--world-size (-np) and --nproc-per-node cannot go together; give one of them, and null "
        "for the other if a config or a resumed run has it");
  if (min != max) {
    throw InputError(
        "--world-size (-np) is fixed, but --nnodes is a range; give --nproc-per-node instead");
  }
  if (!rendezvous.hosts.empty()) return;
  if (*options.world_size % max != 0 || *options.world_size / max > kMaxRanksPerNode) {
    throw InputError(
        strf("--world-size (-np) is {}, which {} cannot share evenly, with at most {} "
             "each; give each its --nproc-per-node",
             *options.world_size, count_of(max, "node"), kMaxRanksPerNode));
  }
}

void plan_for_hosts(Rendezvous& rendezvous, const LaunchOptions& options, std::vector<Host> hosts) {
  const auto count = static_cast<int>(hosts.size());
  if (options.node_rank)
    throw InputError(
        "--node-rank is for one launcher per node; with a list of hosts, their order decides");
  if (options.nnodes.empty()) rendezvous.nodes = {count, count};
  if (count < rendezvous.nodes.min) {
    throw InputError(strf("--nnodes asks for at least {}, but there {}",
                          count_of(rendezvous.nodes.min, "node"),
                          count == 1 ? "is 1 host" : strf("are {} hosts", count)));
  }
  const auto spares = hosts.begin() + std::min(count, rendezvous.nodes.max);
  rendezvous.hosts.assign(hosts.begin(), spares);
  rendezvous.spare_hosts.assign(spares, hosts.end());
  rendezvous.has_spare_hosts = spares != hosts.end();
  for (Host& host : rendezvous.hosts) limit_slots(host, options);
  const std::int64_t wanted = config::parse_integer(options.nproc_per_node).value_or(0);
  for (Host& host : rendezvous.spare_hosts) {
    if (std::ssize(host.slots) > wanted) limit_slots(host, options);
  }
}

void check_etcd_options(const LaunchOptions& options, const config::EtcdTuning& tuning) {
  if (!options.uses_etcd() && tuning != config::EtcdTuning{})
    throw InputError(
        "--rdzv-conf has settings for etcd; add --rdzv-backend etcd, or leave them out");
  if (options.uses_etcd() && options.has_hosts())
    throw InputError(
        "--rdzv-backend etcd is for one launcher per node, and cannot go with a list of hosts");
  if (options.uses_etcd() && options.rdzv_endpoint.empty())
    throw InputError("--rdzv-backend etcd needs etcd's address, as in --rdzv-endpoint HOST:2379");
}

void plan_for_etcd(Rendezvous& rendezvous, const LaunchOptions& options,
                   const std::optional<SchedulerPlace>& scheduler) {
  const config::EtcdTuning& tuning = rendezvous.etcd_tuning;
  if (tuning.protocol != "https" &&
      !(tuning.ca_cert + tuning.ssl_cert + tuning.ssl_cert_key).empty())
    throw InputError(
        "--rdzv-conf names certificates, which plain HTTP would not use; add protocol=https");
  rendezvous.etcd = config::parse_endpoints(options.rdzv_endpoint);
  for (config::Endpoint& endpoint : rendezvous.etcd)
    endpoint.port = endpoint.port.value_or(kEtcdPort);
  rendezvous.role = Rendezvous::Role::kElected;
  if (scheduler && rendezvous.job_id.empty()) rendezvous.job_id = scheduler->job_id;
}

void follow_scheduler(Rendezvous& rendezvous, config::Endpoint& endpoint,
                      const SchedulerPlace& place, const Environment& environment) {
  const bool counts_nodes =
      place.count <= rendezvous.nodes.max && place.count >= rendezvous.nodes.min;
  const bool has_place = place.count == 0 ? place.rank < rendezvous.nodes.max : counts_nodes;
  if (!rendezvous.node_rank && has_place) rendezvous.node_rank = place.rank;
  if (rendezvous.job_id.empty()) rendezvous.job_id = place.job_id;
  if (endpoint.host.empty()) endpoint.host = value_of(environment, "MASTER_ADDR");
  if (endpoint.host.empty()) endpoint.host = place.first_host;
  if (endpoint.host.empty())
    throw InputError(
        strf("{} does not say where its first process runs; give that host with --master-addr",
             place.name));
  const std::int64_t port = to_integer(value_of(environment, "MASTER_PORT")).value_or(0);
  if (!endpoint.port)
    endpoint.port =
        port > 0 && port <= 65535 ? static_cast<std::uint16_t>(port) : port_for(place.job_id);
}

Rendezvous::Role role_of(const Rendezvous& rendezvous, std::optional<bool> is_host) {
  using Role = Rendezvous::Role;
  if (is_host) return *is_host ? Role::kCoordinator : Role::kMember;
  if (!rendezvous.node_rank) return Role::kEither;
  return rendezvous.node_rank == 0 ? Role::kCoordinator : Role::kMember;
}

}  // namespace

Rendezvous plan_rendezvous(const LaunchOptions& options, const Environment& environment,
                           std::vector<Host> hosts) {
  if (options.standalone && !hosts.empty())
    throw InputError("--standalone means one node, and cannot go with a list of hosts");
  if (options.standalone) {
    check_world_size(options, {});
    return {.host = "127.0.0.1"};
  }
  if (options.world_size && !hosts.empty())
    hosts = fill_hosts(std::move(hosts), *options.world_size);

  const config::RendezvousTuning tuning = config::parse_rendezvous_tuning(options.rdzv_conf);
  Rendezvous rendezvous{.node_rank = options.node_rank, .job_id = options.rdzv_id};
  rendezvous.join_timeout =
      tuning.join_timeout.value_or(hosts.empty() ? rendezvous.join_timeout : 60);
  rendezvous.last_call = tuning.last_call_timeout.value_or(rendezvous.last_call);
  rendezvous.heartbeat_timeout =
      std::max(tuning.heartbeat_timeout.value_or(options.heartbeat_timeout), 0.1);
  rendezvous.etcd_tuning = tuning.etcd;
  check_etcd_options(options, tuning.etcd);
  config::Endpoint endpoint = given_endpoint(options);
  const auto scheduler = hosts.empty() ? read_scheduler(environment) : std::nullopt;
  if (scheduler && scheduler->count > 0) rendezvous.nodes = {scheduler->count, scheduler->count};
  if (!options.nnodes.empty()) rendezvous.nodes = config::parse_node_range(options.nnodes);

  if (!hosts.empty()) {
    plan_for_hosts(rendezvous, options, std::move(hosts));
  } else if (rendezvous.nodes.max > 1 && options.uses_etcd()) {
    plan_for_etcd(rendezvous, options, scheduler);
  } else if (rendezvous.nodes.max > 1) {
    if (scheduler) follow_scheduler(rendezvous, endpoint, *scheduler, environment);
    if (endpoint.port == 0)
      throw InputError("the other nodes cannot guess a free port; give a port other than 0");
    if (!endpoint.port) endpoint.port = kStaticPort;
  }
  check_world_size(options, rendezvous);
  // As in torchrun, these back ends deal out node ranks themselves.
  if (options.rdzv_backend != "static" &&
      (!options.rdzv_endpoint.empty() || rendezvous.nodes.max == 1))
    rendezvous.node_rank.reset();
  if (rendezvous.node_rank >= rendezvous.nodes.max) {
    throw InputError(
        strf("--node-rank is {}, but the job has {} and they count from 0; check --nnodes",
             *rendezvous.node_rank, count_of(rendezvous.nodes.max, "node")));
  }
  if (rendezvous.nodes.max > 1 && rendezvous.hosts.empty() && rendezvous.etcd.empty())
    rendezvous.role = role_of(rendezvous, tuning.is_host);
  if (endpoint.host.empty() && rendezvous.role != Rendezvous::Role::kMember)
    endpoint.host = options.local_addr;
  rendezvous.host = endpoint.host.empty() && rendezvous.hosts.empty() ? "127.0.0.1" : endpoint.host;
  rendezvous.port = endpoint.port.value_or(0);
  return rendezvous;
}

}  // namespace dtrain::launch
