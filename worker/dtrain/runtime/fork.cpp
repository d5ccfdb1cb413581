#include "dtrain/runtime/fork.h"

#include "runtime/rank/fork_server.h"

extern "C" {

/// Defined by DTRAIN_FORKS_IN_MAIN.
[[gnu::weak]] extern const int dtrain_forks_in_main;

/// The launcher looks for this text in a program before it asks it to be a template. The library's
/// link options name this symbol, which also pulls this file into every program.
[[gnu::used, gnu::retain]] extern const char dtrain_fork_mark[] = "dtrain fork protocol 1";
}

namespace dtrain {
namespace {

// Runs after the shared libraries' initialisers, and before the program's own.
[[gnu::constructor(101)]] void fork_before_main() {
  if (&dtrain_forks_in_main == nullptr) fork_ranks();
}

}  // namespace

void fork_ranks() { forking::serve(); }

bool is_fork_template() { return forking::is_template(); }

}  // namespace dtrain
