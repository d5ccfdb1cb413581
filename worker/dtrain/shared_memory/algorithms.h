#pragma once

#include <span>
#include <vector>

#include "dtrain/shared_memory/reduce.h"
#include "dtrain/shared_memory/segment.h"

// Collectives of any size over a Segment, a slot at a time.
namespace dtrain::detail::shared {

using Bytes = std::span<std::byte>;

void barrier(Segment& segment);
void all_reduce(Segment& segment, Bytes data, Arithmetic arithmetic);
void broadcast(Segment& segment, Bytes data, int source);

/// `outputs` has a place for each member's `input`, or is empty on a member that wants none.
void gather(Segment& segment, Bytes input, const std::vector<Bytes>& outputs);

/// Each member gets the reduction of the members' `inputs` at its own index.
void reduce_scatter(Segment& segment, const std::vector<Bytes>& inputs, Bytes output,
                    Arithmetic arithmetic);

}  // namespace dtrain::detail::shared
