#pragma once

#include <stdexcept>

#include "launcher/plan/job.h"

// What a job's target is, and what is to run it.
namespace dtrain::launch {

/// Something that the job needs in order to start is not installed.
class NotFoundError : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// Throws InputError.
Job::Kind classify(const JobRequest& request, const Machine& machine);

/// These three throw NotFoundError.
fs::path find_dtrain(const Job& job);
fs::path find_worker(const Machine& machine);
fs::path find_python(const Machine& machine);

bool is_python_or_a_script_for_it(const fs::path& program);
bool is_linked_with_our_library(const fs::path& program);
bool calls_mpi(const fs::path& program);

}  // namespace dtrain::launch
