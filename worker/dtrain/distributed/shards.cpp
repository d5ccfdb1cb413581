#include "dtrain/distributed/shards.h"

#include <algorithm>

namespace dtrain::detail {
namespace {

std::int64_t row_length(const std::vector<at::Tensor>& wholes, int ranks) {
  std::int64_t length = 0;
  for (const at::Tensor& whole : wholes) length += share_length(whole.numel(), ranks);
  return length;
}

/// Calls `visit(packed, part)` with matching views of `rows` and of each tensor.
template <class Visit>
void match_rows(const at::Tensor& rows, const std::vector<at::Tensor>& wholes, const Visit& visit) {
  std::int64_t offset = 0;
  for (const at::Tensor& whole : wholes) {
    const std::int64_t length = share_length(whole.numel(), static_cast<int>(rows.size(0)));
    if (length == 0) continue;
    const at::Tensor column = rows.narrow(1, std::exchange(offset, offset + length), length);
    const std::int64_t full = whole.numel() / length;
    const std::int64_t rest = whole.numel() % length;
    visit(column.narrow(0, 0, full), whole.narrow(0, 0, full * length).view({full, length}));
    if (rest > 0) visit(column[full].narrow(0, 0, rest), whole.narrow(0, full * length, rest));
  }
}

void copy_in(const at::Tensor& packed, const at::Tensor& part) { packed.copy_(part); }
void copy_out(const at::Tensor& packed, const at::Tensor& part) { part.copy_(packed); }

}  // namespace

std::int64_t share_length(std::int64_t elements, int ranks) {
  // Vectorised kernels round a tensor's tail differently. With whole vectors in each share, the
  // tail is the same elements as without ZeRO.
  const std::int64_t unit = std::int64_t{64} * ranks;
  return (elements + unit - 1) / unit * 64;
}

at::Tensor share_of(const at::Tensor& whole, int rank, int ranks) {
  const std::int64_t length = share_length(whole.numel(), ranks);
  return whole.slice(0, rank * length, (rank + 1) * length);
}

at::Tensor pack_shares(const std::vector<at::Tensor>& wholes, int ranks) {
  at::Tensor rows = wholes.at(0).new_zeros({ranks, row_length(wholes, ranks)});
  match_rows(rows, wholes, copy_in);
  return rows;
}

void unpack_shares(const at::Tensor& rows, const std::vector<at::Tensor>& wholes) {
  match_rows(rows, wholes, copy_out);
}

at::Tensor pack_own_shares(const std::vector<at::Tensor>& wholes, int rank, int ranks) {
  at::Tensor row = wholes.at(0).new_empty({row_length(wholes, ranks)});
  std::int64_t offset = 0;
  for (const at::Tensor& whole : wholes) {
    const at::Tensor share = share_of(whole, rank, ranks);
    row.narrow(0, offset, share.numel()).copy_(share);
    offset += share_length(whole.numel(), ranks);
  }
  return row;
}

bool is_packed(const std::vector<at::Tensor>& wholes, int ranks) {
  return wholes.size() == 1 && wholes[0].numel() == ranks * share_length(wholes[0].numel(), ranks);
}

std::vector<std::vector<std::size_t>> group_by_size(const std::vector<at::Tensor>& tensors,
                                                    std::int64_t bytes) {
  std::vector<std::vector<std::size_t>> groups;
  std::int64_t filled = 0;
  for (std::size_t index = 0; index < tensors.size(); ++index) {
    const auto own = static_cast<std::int64_t>(tensors[index].nbytes());
    if (index == 0 || filled + own > bytes ||
        tensors[index].dtype() != tensors[index - 1].dtype()) {
      groups.emplace_back();
      filled = 0;
    }
    groups.back().push_back(index);
    filled += own;
  }
  return groups;
}

}  // namespace dtrain::detail
