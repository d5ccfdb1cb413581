// `dtrain doctor` is a small job whose ranks are `dtrain doctors-rank`, so it tries the very
// path that a real job takes. They print findings as "level<tab>text<tab>remedy".
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <map>

#include "dtrain/terminal.h"
#include "dtrain/text.h"
#include "launcher/cli/commands.h"
#include "launcher/doctor/checks.h"
#include "launcher/plan/gpus.h"
#include "launcher/plan/resolve.h"
#include "runtime/ipc/sockets.h"

namespace dtrain::launch {
namespace {

constexpr const char* kPythonProbe = R"(
import datetime, os, sys
def tell(*fields):
    if os.environ["LOCAL_RANK"] == "0":
        print(*fields, sep="\t")
try:
    import torch, torch.distributed as dist
except ImportError:
    tell("problem", f"{sys.executable} has no PyTorch either", "install it, or name another Python in PYTHON_EXEC")
    sys.exit()
names = [name for name in ("gloo", "nccl") if dist.is_backend_available(name)]
tell("ok", f"PyTorch {torch.__version__} in {sys.executable}, with {', '.join(names)}; {torch.cuda.device_count()} GPUs")
dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=60))
ones = torch.ones(1)
dist.all_reduce(ones)
assert ones.item() == dist.get_world_size(), "an all-reduce gave a wrong sum"
tell("ok", f"all-reduce on {dist.get_world_size()} ranks over gloo")
dist.destroy_process_group()
)";

constexpr const char* kPartsOfProbe = R"(
import importlib.util, sys
if importlib.util.find_spec("torch") and "_dtrain.notices" in sys.modules:
    import torch
    off = sys.modules["_dtrain.notices"].parts_off
    for text in off.values():
        print("warning", text, "use a release of PyTorch that the manual names, or a later dtrain", sep="\t")
    if not off:
        print("ok", f"every part of the probe works with PyTorch {torch.__version__}", sep="\t")
)";

[[noreturn]] void become(std::vector<std::string> command) {
  std::vector<char*> words(command.size() + 1);
  std::ranges::transform(command, words.begin(), [](std::string& word) { return word.data(); });
  ::execvp(words[0], words.data());
  throw_errno("cannot start " + command[0]);
}

void check_probe(const Machine& machine) {
  const pid_t child = ::fork();
  if (child < 0) throw_errno("cannot fork");
  if (child > 0) return void(::waitpid(child, nullptr, 0));
  try {
    become({find_python(machine), "-uc", kPartsOfProbe});
  } catch (const std::exception&) {
    std::_Exit(EXIT_SUCCESS);  // A machine for the built-in worker needs no Python.
  }
}

/// What `dtrain launch` with these arguments prints on both streams, and whether it succeeded.
std::pair<std::string, bool> capture_launch(const std::vector<std::string>& arguments) {
  auto [reading, writing] = make_socket_pair();
  const pid_t child = ::fork();
  if (child < 0) throw_errno("cannot fork");
  if (child == 0) {
    for (const int stream : {STDOUT_FILENO, STDERR_FILENO}) ::dup2(writing.get(), stream);
    try {
      std::_Exit(launch_command().run(arguments));
    } catch (const std::exception& error) {
      print(strf("{}\n", error.what()));
      std::_Exit(EXIT_FAILURE);
    }
  }
  writing.reset();
  std::string output;
  std::array<char, 4096> block;
  for (ssize_t count = 0; (count = ::read(reading.get(), block.data(), block.size())) > 0;)
    output.append(block.data(), static_cast<std::size_t>(count));
  int status = 0;
  ::waitpid(child, &status, 0);
  return {output, status == 0};
}

std::string describe(const Finding& finding) {
  const Colour colour = finding.level == "ok"
                            ? Colour::kGood
                            : (finding.level == "warning" ? Colour::kWarning : Colour::kBad);
  return strf(
      "  {} {}\n{}", painted(strf("{:<8}", finding.level), colour, wants_colour(STDOUT_FILENO)),
      finding.text, finding.remedy.empty() ? "" : strf("           remedy: {}\n", finding.remedy));
}

int present(const std::string& output, bool has_succeeded) {
  std::map<std::string, std::string> by_host;
  std::string other_lines;
  std::map<std::string, int> counts;
  for (const std::string& line : split(output, '\n')) {
    std::vector<std::string> fields = split(line, '\t');
    if (fields.size() > 2 &&
        (fields[1] == "ok" || fields[1] == "warning" || fields[1] == "problem")) {
      fields.resize(4);
      ++counts[fields[1]];
      by_host[printable(fields[0])] +=
          describe({fields[1], printable(fields[2]), printable(fields[3])});
    } else if (!line.empty()) {
      other_lines += strf("\n           | {}", printable(line));
    }
  }
  if (!has_succeeded) {
    ++counts["problem"];
    by_host["the test job"] +=
        describe({"problem", "it failed:" + other_lines,
                  "mend what is named above; between hosts, TCP must pass on all ports"});
  }
  std::string text;
  for (const auto& [host, findings] : by_host) text += strf("{}\n{}\n", host, findings);
  print(strf("{}{}, {}\n", text, count_of(counts["problem"], "problem"),
             count_of(counts["warning"], "warning")));
  return counts["problem"] == 0 ? EXIT_SUCCESS : EXIT_FAILURE;
}

int run_doctor(const Given& given) {
  const Machine machine = Machine::detect();
  std::vector<std::string> launch{"--tee=1", "--log-line-prefix-template=${hostname}\t",
                                  "--log-dir=/dev/null", "--stdin-rank=none"};
  if (!given.value("hostfile") && !given.value("hosts")) {
    const int gpus = find_gpus(machine.environment).count();
    launch.insert(launch.end(), {"--standalone", strf("--nproc-per-node={}", gpus > 0 ? gpus : 2)});
  }
  for (const auto& [name, values] : given.values) {
    if (!values.empty()) launch.push_back(strf("--{}={}", name, values.back()));
  }
  launch.insert(
      launch.end(),
      {"--no-python", given.value("remote-dtrain").value_or(machine.launcher), "doctors-rank"});
  const auto [output, has_succeeded] = capture_launch(launch);
  return present(output, has_succeeded);
}

}  // namespace

int run_doctors_rank() {
  const Machine machine = Machine::detect();
  std::vector<Finding> findings = check_machine(machine);
  std::vector<std::string> probe;
  try {
    probe = {find_worker(machine), "--probe"};
  } catch (const NotFoundError&) {
    findings.push_back({"warning", "no dtrain-worker, so there is no training from a config",
                        "install it beside dtrain, if you want that"});
    probe = {find_python(machine), "-uc", kPythonProbe};
  }
  for (const auto& [level, text, remedy] : findings) {
    if (value_of(machine.environment, "LOCAL_RANK") == "0")
      print(strf("{}\t{}\t{}\n", level, text, remedy));
  }
  if (value_of(machine.environment, "LOCAL_RANK") == "0") check_probe(machine);
  become(probe);
}

Subcommand doctor_command() {
  std::vector<Option> options = launch_command().options;
  constexpr std::array kShared{"hostfile",    "hosts",         "include",    "exclude",
                               "ssh-command", "remote-dtrain", "master-addr"};
  std::erase_if(
      options, [&](const Option& option) { return std::ranges::count(kShared, option.name) == 0; });
  for (Option& option : options) option.group = "As for dtrain launch";
  return {.name = "doctor",
          .summary = "Check this machine or a hostfile's, with a real all-reduce",
          .synopsis = "[options]",
          .options = options,
          .examples =
              "\nIt exits with 1 if there is a problem.\n\nExample:\n  dtrain doctor "
              "--hostfile hosts\n",
          .body = run_doctor};
}

}  // namespace dtrain::launch
