#pragma once

#include <vector>

#include "dtrain/distributed/group.h"
#include "dtrain/tensors.h"

// How ZeRO deals out parameters. Each one is cut into a share for every rank, so that one large
// layer does not fall to one rank. All tensors here have one dimension.
namespace dtrain::detail {

/// The room for a share. The last shares of a tensor may be shorter, or empty.
std::int64_t share_length(std::int64_t elements, int ranks);

/// A view.
at::Tensor share_of(const at::Tensor& whole, int rank, int ranks);

/// A row for each rank, with its share of every tensor, each padded to `share_length`.
at::Tensor pack_shares(const std::vector<at::Tensor>& wholes, int ranks);
void unpack_shares(const at::Tensor& rows, const std::vector<at::Tensor>& wholes);

/// One such row.
at::Tensor pack_own_shares(const std::vector<at::Tensor>& wholes, int rank, int ranks);
void unpack_own_shares(const at::Tensor& row, const std::vector<at::Tensor>& wholes, int rank,
                       int ranks);

/// An optimizer that updates only this rank's share of each parameter.
class ShardedOptimizer {
 public:
  virtual ~ShardedOptimizer() = default;
  virtual const Group& group() const = 0;
};

}  // namespace dtrain::detail
