#pragma once

#include "dtrain/distributed/group.h"

namespace dtrain::test {

/// The ranks that run these tests together.
inline const Group& job_group() {
  static const Group kGroup = Group::from_environment({.timeout = std::chrono::seconds(120)});
  return kGroup;
}

}  // namespace dtrain::test
