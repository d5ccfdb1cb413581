#include "dtrain/signals.h"

#include <algorithm>
#include <array>
#include <csignal>

#include "dtrain/text.h"

namespace dtrain {
namespace {

struct Signal {
  int number;
  std::string_view name;
};

constexpr auto kSignals = std::to_array<Signal>({
    {SIGHUP, "HUP"},   {SIGINT, "INT"},     {SIGQUIT, "QUIT"}, {SIGILL, "ILL"},
    {SIGTRAP, "TRAP"}, {SIGABRT, "ABRT"},   {SIGBUS, "BUS"},   {SIGFPE, "FPE"},
    {SIGKILL, "KILL"}, {SIGUSR1, "USR1"},   {SIGSEGV, "SEGV"}, {SIGUSR2, "USR2"},
    {SIGPIPE, "PIPE"}, {SIGALRM, "ALRM"},   {SIGTERM, "TERM"}, {SIGCHLD, "CHLD"},
    {SIGCONT, "CONT"}, {SIGSTOP, "STOP"},   {SIGTSTP, "TSTP"}, {SIGTTIN, "TTIN"},
    {SIGTTOU, "TTOU"}, {SIGURG, "URG"},     {SIGXCPU, "XCPU"}, {SIGXFSZ, "XFSZ"},
    {SIGPROF, "PROF"}, {SIGIO, "IO"},       {SIGPWR, "PWR"},   {SIGVTALRM, "VTALRM"},
    {SIGSYS, "SYS"},   {SIGWINCH, "WINCH"},
});

}  // namespace

std::string signal_name(int signal) {
  const auto* const found = std::ranges::find(kSignals, signal, &Signal::number);
  return found == kSignals.end() ? strf("signal {}", signal) : strf("SIG{}", found->name);
}

std::optional<int> signal_number(std::string_view name) {
  const std::string upper = to_upper(trim(name));
  const auto* const found =
      std::ranges::find(kSignals, upper.substr(upper.starts_with("SIG") ? 3 : 0), &Signal::name);
  return found == kSignals.end() ? std::nullopt : std::optional(found->number);
}

}  // namespace dtrain
