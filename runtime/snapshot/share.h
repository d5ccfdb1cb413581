#pragma once

#include <optional>

#include "runtime/checkpoint/rank_file.h"

namespace dtrain::runtime {

/// The ranks among which replicated state is divided: those of one node, so that every node has all
/// of it.
struct Peers {
  int index = 0;
  int count = 1;
  bool write_to_disk = true;  ///< One node's copy is enough there.
};

/// The range that this rank copies of a tensor that all ranks hold alike. Nothing if a peer copies
/// all of it.
std::optional<Piece> share_of(const std::string& name, const TensorType& type, const Peers& peers);

}  // namespace dtrain::runtime
