#pragma once

namespace dtrain {

/// Makes SIGSEGV, SIGBUS, SIGFPE, SIGILL and SIGABRT print the failing thread's stack to stderr
/// before they end the process as usual. Link with -rdynamic to see the program's own functions.
void install_crash_handler();

}  // namespace dtrain
