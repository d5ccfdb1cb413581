#pragma once

#include "launcher/job/run_claim.h"
#include "launcher/supervisor/supervisor.h"

// What follows for a coordinator from its job's settings.
namespace dtrain::launch {

/// What its store listens on.
std::string address_to_bind(const Rendezvous& rendezvous);

/// Whether another launcher can take the job over from this one, or this one from another.
bool may_be_taken_over(const Job& job);

Authority::Basis basis_of_authority(const Job& job);
SupervisorOptions supervisor_options(const Job& job, const EarlierJobs& earlier);

}  // namespace dtrain::launch
