#include "launcher/agent/python_support.h"

#include "dtrain/text.h"

namespace dtrain::launch {
namespace {

constexpr char kArchive[] = {
#include "python_archive.inc"
};

}  // namespace

PythonSupport::PythonSupport() : archive_("dtrain-python", {kArchive, sizeof kArchive}) {}

bool PythonSupport::fits_file_limit() { return may_grow_file_to(sizeof kArchive); }

void PythonSupport::hook_into(Environment& environment) const {
  const std::string original = value_of(environment, "PYTHONPATH");
  environment["PYTHONPATH"] = original.empty() ? archive_.path() : archive_.path() + ":" + original;
}

std::vector<std::string> PythonSupport::template_command(const Job& job) const {
  std::vector<std::string> command{job.runner, "-u", archive_.path(),
                                   join(job.options().preload, ",")};
  if (job.options().module) command.emplace_back("-m");
  command.push_back(job.request.target.at(0));
  return command;
}

// The archive takes the place of the working directory, where a folder may have an SDK's name.
std::vector<std::string> PythonSupport::command_for(const std::string& python,
                                                    const std::string& module) const {
  return {python, "-c",
          strf("import sys; sys.path[:] = ['{0}', *filter(None, sys.path)]; from _dtrain.{1} "
               "import main; main()",
               archive_.path(), module)};
}

}  // namespace dtrain::launch
