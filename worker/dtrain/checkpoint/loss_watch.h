#pragma once

#include <vector>

#include "dtrain/distributed/group.h"
#include "dtrain/error.h"

namespace dtrain::detail {

/// The losses of the steps since the last check-in. They stay on their device until then, so that a
/// step need not wait for it.
class LossWatch {
 public:
  explicit LossWatch(Group group) : group_(std::move(group)) {}

  /// An undefined `loss` counts as 0.
  void add(const at::Tensor& loss);
  bool is_empty() const { return losses_.empty(); }

  /// Returns each step's loss summed over the ranks, and forgets them. Throws NonFiniteError on all
  /// ranks; the steps end with `last_step`.
  std::vector<double> sum_over_ranks(std::int64_t last_step);

 private:
  Group group_;
  std::vector<at::Tensor> losses_;
};

/// The job's rank, and the text, of the first member whose `text` is not empty; of rank 0 if there
/// is none. A collective.
std::pair<int, std::string> first_to_say(const Group& group, const std::string& text);

}  // namespace dtrain::detail
