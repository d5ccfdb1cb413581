#pragma once

#include <cstdint>
#include <string>
#include <variant>
#include <vector>

#include "launcher/supervisor/messages.h"
#include "launcher/supervisor/roster.h"
#include "launcher/supervisor/verdict.h"

// What the supervisor asks its driver to do.
namespace dtrain::launch {

struct Command {
  NodeId node = 0;
  NodeCommand command;
};

struct ResetStore {
  std::vector<int> ranks_by_node;  ///< Of the attempt that begins.
};

/// A message for the user.
struct Say {
  std::string text;
  bool to_all_nodes = false;  ///< Also on those that have a launcher of their own.
};

/// A line for events.jsonl.
struct Record {
  using Fields = std::vector<
      std::pair<std::string, std::variant<std::int64_t, double, std::string, std::vector<int>>>>;

  std::string event;
  int attempt = 0;
  Fields fields;
};

/// Lets a node go that has asked to leave.
struct Dismiss {
  NodeId node = 0;
  Verdict verdict;
};

/// The verdict, as it stands while processes that are still writing hold up the job's end.
struct Foretell {
  Verdict verdict;
};

/// Nothing more will be saved, and the job waits for its mirror.
struct FinishMirror {
  KnownCheckpoints saved;
};

/// The last action.
struct Finish {
  Verdict verdict;
};

using Action =
    std::variant<Command, ResetStore, Say, Record, Dismiss, Foretell, FinishMirror, Finish>;
using Actions = std::vector<Action>;

}  // namespace dtrain::launch
