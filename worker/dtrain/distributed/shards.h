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

/// Whether `wholes` is one tensor that already lies as `pack_shares` would lay it.
bool is_packed(const std::vector<at::Tensor>& wholes, int ranks);

/// The indices of neighbours of one type that have at most `bytes` together, or of a larger tensor.
std::vector<std::vector<std::size_t>> group_by_size(const std::vector<at::Tensor>& tensors,
                                                    std::int64_t bytes);

/// An optimizer that updates only this rank's share of each parameter.
class ShardedOptimizer {
 public:
  virtual ~ShardedOptimizer() = default;
  virtual const Group& group() const = 0;

  /// If set, it gives this rank's share of the gradient of a parameter that has no whole one.
  std::function<at::Tensor(const at::Tensor& parameter)> gradient_share;
};

}  // namespace dtrain::detail
