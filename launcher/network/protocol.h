#pragma once

#include <optional>
#include <string>
#include <variant>

#include "launcher/plan/job.h"
#include "launcher/supervisor/messages.h"
#include "launcher/supervisor/succession.h"

// What a coordinator and another node's agent say to each other over a Link. No message carries a
// command line or an environment: an agent has those from its own arguments, or through ssh.
namespace dtrain::launch::protocol {

/// An agent's first byte, which tells it from the store's clients on the port that they share.
inline constexpr char kMagic = '\xD7';

/// What all nodes of a job must have in common.
struct Identity {
  std::string job_id;
  int min_nodes = 1;
  int max_nodes = 1;
  std::string config_digest;
  std::string arguments_digest;  ///< It may differ in a job that has an id.
};

/// Lines of the coordinator's files in the run directory.
struct Journal {
  std::string events;
  std::string throughput;
};

/// The job as its coordinator describes it.
struct JobNews {
  std::string instance;  ///< Random, and the same under every coordinator of the job.
  std::string run_id;
  RunReference run;
  JobState state;
};

/// What a node that has lost its coordinator brings to the next.
struct Handover {
  std::string instance;
  std::string run_id;
  RunReference run;
  std::string coordinator_id;
  Succession succession;
  std::optional<int> place;  ///< Its node rank in its last attempt.
  Journal journal;           ///< Only a few nodes have it.
};

struct Hello {
  Identity identity;
  std::string host;
  int ranks = 1;
  std::optional<int> node_rank;
  bool came_through_ssh = false;
  std::string launcher_id;
  std::string ranks_address;  ///< That its ranks will connect from.
  std::optional<Handover> handover;
};

struct Ping {
  std::int64_t sent_at = 0;  ///< On the agent's own clock.
  std::int64_t echo = 0;     ///< The `answered_at` of the last Pong, or 0.
};

struct Interrupted {
  int signal = 0;
};

/// The agent can do nothing more.
struct Broken {
  std::string reason;
};

using ToCoordinator = std::variant<Hello, Ping, NodeReport, Interrupted, Broken>;

struct Welcome {
  JobNews job;
  std::string coordinator_id;
  std::string coordinator_host;
  double heartbeat_timeout = 0;
  int max_restarts = 0;
};

struct Refusal {
  std::string reason;
};

/// Grants a lease.
struct Pong {
  std::int64_t sent_at = 0;
  std::int64_t term = 0;         ///< From `sent_at` on.
  int first_attempt = 0;         ///< That may run.
  std::int64_t answered_at = 0;  ///< On the coordinator's clock.
};

struct JournalUpdate {
  bool is_whole = false;
  Journal lines;
};

struct Notice {
  std::string text;
};

/// The last message.
struct Farewell {
  Verdict verdict;
};

using ToAgent = std::variant<Welcome, Refusal, Pong, NodeCommand, Notice, Farewell, JobNews,
                             JournalUpdate, CarryFile>;

Identity identity_of(const JobRequest& request);

/// Why a node with `theirs` does not belong to the job with `ours`, if it does not.
std::optional<std::string> find_mismatch(const Identity& ours, const Identity& theirs);

}  // namespace dtrain::launch::protocol
