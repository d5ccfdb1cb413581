#pragma once

#include <string>
#include <variant>
#include <vector>

#include "rendezvous/rank_environment.h"

// What an agent and its keeper say to each other.
namespace dtrain::launch::keeper {

/// Comes with three descriptors: the rank's stdin, stdout and stderr.
struct Start {
  int attempt = 0;
  int local_rank = 0;
  std::vector<std::string> command;
  Environment environment;
};

/// Sends `signal` to each rank's process group, then SIGTERM to whatever outlives the ranks.
struct Stop {
  int attempt = 0;
  int signal = 0;
};

/// SIGKILL for every descendant, until none is left.
struct Kill {
  int attempt = 0;
};

using Request = std::variant<Start, Stop, Kill>;

struct Started {
  int attempt = 0;
  int local_rank = 0;
  int pid = 0;
};

struct NotStarted {
  int attempt = 0;
  int local_rank = 0;
  int error = 0;  ///< An errno.
};

struct Exited {
  int attempt = 0;
  int local_rank = 0;
  int wait_status = 0;
};

/// Processes that outlived the ranks, and have been asked to end.
struct Leftovers {
  int attempt = 0;
  std::vector<std::string> names;
};

/// Answers Stop and Kill, once no descendant is left.
struct Quiet {
  int attempt = 0;
};

using Report = std::variant<Started, NotStarted, Exited, Leftovers, Quiet>;

}  // namespace dtrain::launch::keeper
