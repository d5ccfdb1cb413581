#pragma once

#include "launcher/plan/job.h"
#include "launcher/plan/placement.h"
#include "launcher/plan/python_source.h"

// What the ranks of Horovod, MPI, JAX and torch_xla need beyond torchrun's contract.
namespace dtrain::launch {

/// Tells the probe the job's framework, unless that is still open.
inline constexpr const char* kFrameworkVariable = "DTRAIN_FRAMEWORK";

/// By itself, or through a library that makes the process group for it.
bool may_use_torch_distributed(const PythonSource& code);

/// The first of those that the code imports, or kAuto.
Framework imported_framework(const PythonSource& code);

/// The same, but also kAuto for code that may use torch.distributed instead. The probe then asks
/// for a framework's variables only if the program starts it.
Framework recognise_framework(const PythonSource& code);

/// What a rank of the job's framework has from its start, unless the user has set it.
Environment framework_defaults(const Job& job, const StoreRoute& store);

/// What tells that framework the rank's place.
Environment place_variables(Framework framework, const Job& job, const Placement& placement,
                            const StoreRoute& store, int local_rank);

/// Whether a rank has those from its start. JAX is told in Open MPI's words, which would mislead
/// other libraries, so unless the user asks for that, the probe shows them to JAX alone.
bool starts_with_place(const Job& job);

/// What a rank lacks that is about to start that framework. Nothing under `--framework torch`.
Environment late_variables(Framework framework, const Job& job, const Placement& placement,
                           const StoreRoute& store, int local_rank);

}  // namespace dtrain::launch
