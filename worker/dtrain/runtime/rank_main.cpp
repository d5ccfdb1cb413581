#include "dtrain/runtime/rank_main.h"

#include <malloc.h>
#include <unistd.h>

#include <cerrno>
#include <chrono>
#include <cstdio>
#include <iostream>
#include <thread>

#include <c10/util/Exception.h>

#include "dtrain/clock.h"
#include "dtrain/error.h"
#include "dtrain/text.h"
#include "runtime/rank/environment.h"
#include "runtime/rank/error_file.h"
#include "runtime/rank/leftovers.h"
#include "runtime/storage/channel.h"
#include "runtime/storage/in_process.h"

namespace dtrain {
namespace {

void complain(std::string_view message) {
  std::ignore =
      write_all(STDERR_FILENO, strf("{}: {}\n", printable(program_invocation_short_name), message));
}

// Without unwinding: the destructor of a process group waits for collectives that will not end.
[[noreturn]] void end_with(const std::string& message, int status, bool is_permanent) {
  std::cout.flush();
  complain(message);
  const RecordedError error{.message = message, .time = epoch_seconds(), .permanent = is_permanent};
  runtime::report_error(error);
  // Other launchers know only the file.
  if (const char* const file = std::getenv(kErrorFileVariable)) {
    try {
      replace_file(file, error.to_json(), Durability::kProcessCrash);
    } catch (const std::system_error& unwritable) {
      complain(unwritable.what());
    }
  }
  exit_at_once(status);
}

// The launcher blames the first to fail, and then stops this rank.
void let_the_culprit_go_first() { std::this_thread::sleep_for(std::chrono::seconds(2)); }

}  // namespace

int run_as_rank(const std::function<int()>& body) {
  try {
    return body();
  } catch (const InputError& error) {
    end_with(error.what(), kExitBadInput, /*is_permanent=*/true);
  } catch (const NonFiniteError& error) {
    if (error.rank != RankEnvironment::from(current_environment()).rank) let_the_culprit_go_first();
    end_with(error.what(), EXIT_FAILURE, /*is_permanent=*/true);
  } catch (const PeerError& error) {
    let_the_culprit_go_first();
    end_with(error.what(), EXIT_FAILURE, /*is_permanent=*/false);
  } catch (const c10::Error& error) {
    end_with(error.what_without_backtrace(), EXIT_FAILURE, /*is_permanent=*/false);
  } catch (const std::exception& error) {
    end_with(error.what(), EXIT_FAILURE, /*is_permanent=*/false);
  }
}

void exit_at_once(int status) {
  std::cout.flush();
  std::fflush(nullptr);
  remove_openmp_registration(::getpid());
  std::_Exit(runtime::status_after_saves(status));
}

void keep_freed_memory() {
  ::mallopt(M_MMAP_THRESHOLD, 32 << 20);  // the largest that glibc allows
  ::mallopt(M_TRIM_THRESHOLD, 1 << 30);
}

}  // namespace dtrain
