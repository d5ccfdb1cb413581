#pragma once

#include "launcher/supervisor/messages.h"
#include "runtime/storage/messages.h"

// What a probe says to its agent, as `read_message` reads it.
namespace dtrain::launch::probe {

struct Started {};
/// It has made a process group, and from now on answers questions.
struct Listening {};
struct Inspected {
  std::optional<CollectiveLog> collectives;
  std::string exception;
};
/// The program has ended with an error, but its threads and exit handlers may still run.
struct Ending {
  int status = 1;
  std::string exit_message;
  std::optional<RecordedError> error;
  std::optional<CollectiveLog> collectives;
  Incident incident;
};
/// Those are done too.
struct Exiting {};
struct Pace {
  double data_wait = 0;
};
/// An import begins, or has ended. The note is for a standby, and is passed on unread.
struct Import {
  bool has_ended = false;
  std::string note;
  std::string module;
  std::string obstacle;
};
struct Prompt {
  std::string kind;  ///< "input", "debugger", or "remote" for a debugger that needs no keyboard.
};
struct Profiled {
  std::string file;
  std::string problem;
};
/// Asks for that framework's variables.
struct Uses {
  std::string framework;
};
struct SwallowsSigterm {};

/// The agent passes the last four on to the supervisor.
using Message = std::variant<runtime::channel::Hello, Started, Listening, Inspected, Ending,
                             Exiting, Pace, Import, Prompt, Profiled, Uses, SwallowsSigterm,
                             WorldMismatch, RankNotice, RankFinding, RankFingerprints>;

}  // namespace dtrain::launch::probe
