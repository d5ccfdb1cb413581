#include "dtrain/runtime/crash_handler.h"

#include <dlfcn.h>
#include <execinfo.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <csignal>
#include <cstdint>
#include <string_view>
#include <tuple>

namespace dtrain {
namespace {

struct Fatal {
  int signal;
  std::string_view name;
};

constexpr auto kFatal = std::to_array<Fatal>({{SIGSEGV, "SIGSEGV"},
                                              {SIGBUS, "SIGBUS"},
                                              {SIGFPE, "SIGFPE"},
                                              {SIGILL, "SIGILL"},
                                              {SIGABRT, "SIGABRT"}});

// The heap may be what is broken, so nothing here allocates. The launcher demangles the names.
void print(std::string_view text) {
  std::ignore = ::write(STDERR_FILENO, text.data(), text.size());
}

void print_frame(void* address) {
  Dl_info found{};
  ::dladdr(address, &found);
  const std::string_view file = found.dli_fname != nullptr ? found.dli_fname : "?";
  std::array<char, 16> digits{};
  const auto offset =
      reinterpret_cast<std::uintptr_t>(address) - reinterpret_cast<std::uintptr_t>(found.dli_fbase);
  const char* const end =
      std::to_chars(digits.data(), digits.data() + digits.size(), offset, 16).ptr;
  print("  ");
  print(file.substr(file.rfind('/') + 1));
  print("+0x");
  print({digits.data(), end});
  print(" ");
  print(found.dli_sname != nullptr ? found.dli_sname : "");
  print("\n");
}

void on_fatal_signal(int signal) {
  ::alarm(5);  // in case the crash left the loader's lock held
  print("Fatal signal ");
  print(std::ranges::find(kFatal, signal, &Fatal::signal)->name);
  print(", innermost frame first:\n");
  constexpr int kOwnFrames = 2;  // this handler and the kernel's trampoline
  std::array<void*, 64> frames{};
  const int count = ::backtrace(frames.data(), frames.size());
  for (int frame = kOwnFrames; frame < count; ++frame)
    print_frame(frames[static_cast<std::size_t>(frame)]);
  ::raise(signal);
}

}  // namespace

void install_crash_handler() {
  std::array<void*, 1> unused{};
  ::backtrace(unused.data(), unused.size());  // its first call loads the unwinder, which allocates

  static std::array<char, 1 << 16> stack;  // for a crash that is a stack overflow
  const stack_t alternate{.ss_sp = stack.data(), .ss_size = stack.size()};
  ::sigaltstack(&alternate, nullptr);

  struct sigaction action{};
  action.sa_handler = on_fatal_signal;
  action.sa_flags = static_cast<int>(SA_ONSTACK | SA_RESETHAND);
  for (const Fatal& fatal : kFatal) ::sigaction(fatal.signal, &action, nullptr);
}

}  // namespace dtrain
