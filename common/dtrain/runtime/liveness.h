#pragma once

#include <chrono>
#include <cstdint>

#include "dtrain/phase.h"

// Tells `dtrain launch` where this rank is, so that it can notice a hang and name the rank that
// fell behind. Each call is a few stores to memory, and does nothing under another launcher.
// DistributedDataParallel and `evaluate` report by themselves.
namespace dtrain {

/// Every rank should make the same number of these calls, since the count is what is compared.
void report_phase(Phase phase);

/// The number that a report of a hang will quote.
void report_step(std::int64_t step);

/// The current phase is getting on. Ranks may call this as often as each likes.
void report_alive();

// For the goodput in summary.json. A Checkpointer calls them.
namespace detail {
void report_restored_steps(std::chrono::duration<double> time);
void report_saving(std::chrono::steady_clock::duration time);
void report_step_done(std::chrono::steady_clock::time_point began,
                      std::chrono::steady_clock::time_point ended);
}  // namespace detail

}  // namespace dtrain
