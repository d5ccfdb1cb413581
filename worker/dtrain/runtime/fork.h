#pragma once

// A program that is linked with this library works with `dtrain launch --start-method fork` as it
// is: its ranks are forked just before `main`, with LibTorch already loaded.
//
// To share more, such as a data set, write DTRAIN_FORKS_IN_MAIN; at file scope and call
// `fork_ranks()` once it is loaded.

#define DTRAIN_FORKS_IN_MAIN extern "C" const int dtrain_forks_in_main = 1

namespace dtrain {

/// Under `--start-method fork`, this returns once in each rank of each attempt. Otherwise it does
/// nothing. Before it there is no rank yet, so RANK and its like are not set. If the program has
/// started threads or CUDA by then, the launcher says so and spawns the ranks.
void fork_ranks();

/// Whether `fork_ranks()` would fork.
bool is_fork_template();

}  // namespace dtrain
