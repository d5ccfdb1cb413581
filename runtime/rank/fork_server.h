#pragma once

namespace dtrain::forking {

/// Whether this process was started as a template and has not forked yet.
bool is_template();

/// In a template, forks ranks until the job ends, and returns in each of them but never in the
/// template itself. In any other process it returns at once.
void serve();

}  // namespace dtrain::forking
