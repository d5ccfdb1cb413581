#include "dtrain/checkpoint/loss_watch.h"

#include <algorithm>
#include <cmath>

#include <ATen/ATen.h>

#include "dtrain/text.h"

namespace dtrain::detail {

std::pair<int, std::string> first_to_say(const Group& group, const std::string& text) {
  const int member =
      group.all_reduce(text.empty() ? group.size() : group.rank(), Reduction::kMin) % group.size();
  const int rank = group.broadcast(group.job_rank(), member);
  return {rank, group.broadcast(text, member)};
}

void LossWatch::add(const at::Tensor& loss) {
  losses_.push_back(loss.defined() ? loss.detach() : at::zeros({}, group_.device()));
}

std::vector<double> LossWatch::sum_over_ranks(std::int64_t last_step) {
  const std::vector<at::Tensor> losses = std::exchange(losses_, {});
  const at::Tensor own = at::stack(losses).flatten().to(c10::kCPU, at::kDouble);
  TORCH_CHECK(own.numel() == std::ssize(losses), "a step's loss must be one number");
  std::vector<double> sums(own.const_data_ptr<double>(),
                           own.const_data_ptr<double>() + own.numel());
  group_.all_reduce(at::from_blob(sums.data(), {std::ssize(sums)}, at::kDouble));

  const auto bad = std::ranges::find_if_not(sums, [](double sum) { return std::isfinite(sum); });
  if (bad == sums.end()) return sums;
  const auto own_loss = own[bad - sums.begin()].item<double>();
  const auto [rank, value] =
      first_to_say(group_, std::isfinite(own_loss) ? "" : (std::isnan(own_loss) ? "nan" : "inf"));
  throw NonFiniteError(
      strf("the loss is not finite ({}) at step {} on rank {}; lower the learning "
           "rate or look for a bad sample. Nothing from that step on was saved",
           value.empty() ? "inf" : value, last_step + 1 - (sums.end() - bad), rank),
      rank);
}

}  // namespace dtrain::detail
