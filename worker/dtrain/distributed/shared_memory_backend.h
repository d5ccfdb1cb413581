#pragma once

#include <functional>
#include <memory>

#include "dtrain/distributed/backend.h"
#include "dtrain/shared_memory/segment.h"

namespace dtrain::detail {

/// How one rank reaches the others.
struct SharedMemoryLinks {
  std::unique_ptr<Segment> node;  ///< Null if no other member is on this node.
  BackendPtr leaders;             ///< On the first member of each node, if there are several nodes.
  BackendPtr gloo;                ///< All members. Null in a group of one.
  bool spans_nodes = false;
};

/// A back end for CPU tensors. On one node the collectives that training needs go through shared
/// memory. Across nodes an all-reduce is summed within each node, then among the nodes over Gloo.
/// All else is passed to Gloo.
BackendPtr make_shared_memory_backend(const BackendRequest& request, SharedMemoryLinks links);

}  // namespace dtrain::detail
