#include "launcher/plan/programs.h"

#include <unistd.h>

#include <cstring>
#include <fstream>

#include "dtrain/error.h"
#include "dtrain/text.h"

namespace dtrain::launch {
namespace {

bool is_executable(const fs::path& file) {
  std::error_code ignored;
  return fs::is_regular_file(file, ignored) && ::access(file.c_str(), X_OK) == 0;
}

fs::path find_beside_launcher_or_on_path(const std::vector<std::string>& names,
                                         const Machine& machine) {
  for (const std::string& name : names) {
    fs::path beside = machine.launcher.parent_path() / name;
    if (is_executable(beside)) return beside;
  }
  for (const std::string& name : names) {
    fs::path found = find_program(name, machine.environment);
    if (!found.empty()) return found;
  }
  return {};
}

/// Nothing if dtrain has an environment of its own, as conda's base is not.
fs::path find_activated_python(const Machine& machine) {
  const fs::path prefix = machine.launcher.parent_path().parent_path();
  std::error_code ignored;
  if (fs::exists(prefix / "pyvenv.cfg", ignored) ||
      (fs::exists(prefix / "conda-meta", ignored) && !fs::exists(prefix / "condabin", ignored)))
    return {};
  for (const char* const variable : {"VIRTUAL_ENV", "CONDA_PREFIX"}) {
    const fs::path activated = value_of(machine.environment, variable);
    if (!activated.empty() && is_executable(activated / "bin/python"))
      return activated / "bin/python";
  }
  return {};
}

std::string first_line_of(const fs::path& file) {
  std::error_code ignored;
  const std::string start =
      fs::is_regular_file(file, ignored) ? try_read_file(file, 256).value_or("") : "";
  return start.substr(0, start.find('\n'));
}

// torchrun would hand these to Python, which cannot run them.
bool is_clearly_a_program(const std::string& target, const Machine& machine) {
  if (to_lower(target).ends_with(".py")) return false;
  std::error_code ignored;
  if (!fs::exists(target, ignored)) {
    return !contains(target, "/") && !find_program(target, machine.environment).empty();
  }
  const std::string line = first_line_of(target);
  return contains(target, "/") && is_executable(target) &&
         (line.starts_with("\177ELF") || (line.starts_with("#!") && !contains(line, "python")));
}

}  // namespace

// A program that uses our library may be its own launcher.
fs::path find_dtrain(const Job& job) {
  const std::vector<std::string>& target = job.request.target;
  if (target.empty() || target[0] != job.machine.launcher) return job.machine.launcher;
  fs::path dtrain = find_beside_launcher_or_on_path({"dtrain"}, job.machine);
  if (dtrain.empty()) throw NotFoundError("found no dtrain on PATH");
  return dtrain;
}

fs::path find_worker(const Machine& machine) {
  fs::path worker = find_beside_launcher_or_on_path({"dtrain-worker"}, machine);
  if (worker.empty()) {
    throw NotFoundError(
        strf("training from a config needs dtrain-worker, which is neither beside {} nor on PATH",
             in_quotes(machine.launcher.native())));
  }
  return worker;
}

fs::path find_python(const Machine& machine) {
  const std::string chosen = value_of(machine.environment, "PYTHON_EXEC");
  fs::path python = chosen.empty() ? find_activated_python(machine) : fs::path(chosen);
  if (python.empty()) python = find_beside_launcher_or_on_path({"python", "python3"}, machine);
  if (python.empty()) throw NotFoundError("found no python on PATH; name one in PYTHON_EXEC");
  return python;
}

bool is_python_or_a_script_for_it(const fs::path& program) {
  const std::string line = first_line_of(program);
  if (line.starts_with("#!")) return contains(line, "python");
  return program.filename().native().starts_with("python");
}

Job::Kind classify(const JobRequest& request, const Machine& machine) {
  const LaunchOptions& options = request.options;
  if (options.module && (options.no_python || options.run_path)) {
    throw InputError("--module cannot go with --no-python or --run-path; give only one of them");
  }
  if (request.target.empty()) return Job::Kind::kWorker;
  if (options.module) return Job::Kind::kPython;
  const std::string& target = request.target[0];
  if (!options.run_path && (options.no_python || is_clearly_a_program(target, machine)))
    return Job::Kind::kProgram;
  std::error_code ignored;
  if (fs::exists(target, ignored)) return Job::Kind::kPython;
  if (!options.command.empty()) return Job::Kind::kProgram;
  throw InputError(
      strf("there is no file {}; the target is a config (.yaml), a Python script, "
           "a module after -m, or a program after --no-python",
           in_quotes(target)));
}

bool is_linked_with_our_library(const fs::path& program) {
  // Put together here, so that the launcher does not carry the mark itself.
  const std::string mark = strf("dtrain fork protocol {}", 1);
  std::ifstream file(first_line_of(program).starts_with("\177ELF") ? program : "",
                     std::ios::binary);
  std::string window(mark.size() + (1 << 20), '\0');
  while (file.read(window.data() + mark.size(), 1 << 20).gcount() > 0) {
    if (::memmem(window.data(), window.size(), mark.data(), mark.size()) != nullptr) return true;
    window.replace(0, mark.size(), window, window.size() - mark.size());
  }
  return false;
}

// The names that a program takes from shared libraries stand near its start.
bool calls_mpi(const fs::path& program) try {
  if (!first_line_of(program).starts_with("\177ELF")) return false;
  const MappedFile file(program);
  const std::string_view start = file.bytes().substr(0, 32 << 10);
  return contains(start, "MPI_Init") || contains(start, "mpi_init_");
} catch (const std::system_error&) {
  return false;
}

}  // namespace dtrain::launch
