#pragma once

#include <string>
#include <vector>

#include "launcher/supervisor/messages.h"

// Python stacks, as faulthandler and tracebacks write them.
namespace dtrain::launch {

/// Where a rank or a thread is, innermost first. May be empty.
using Place = std::vector<std::string>;

/// Each thread's frames in a dump, the main thread's first, without frames of our own.
std::vector<Place> threads_in(const std::string& dump);

/// The main thread's frames, or the step and phase that the rank has reported.
Place place_of(const RankProgress& seen);

/// The frame that a user would look at first: the innermost that is no library's or, for a program
/// that is installed as one, the innermost that is neither PyTorch's nor Python's.
/// Lines that are not frames are passed over. `lines.size()` if there is none.
std::size_t find_own_frame(const std::vector<std::string>& lines, bool is_innermost_first);

/// The first `most` lines of a place, with the program's own frame among them wherever it is.
Place abridge(const Place& place, std::size_t most);

/// The innermost frame, and the program's own if that is another. `place` must not be empty.
std::string in_brief(const Place& place);

/// The workers that a rank is waiting for, if it is waiting for its DataLoader.
std::vector<LoaderWorker> find_stuck_workers(const RankProgress& seen);

/// "DataLoader worker 1 (pid 4711)".
std::string describe(const LoaderWorker& worker);

}  // namespace dtrain::launch
