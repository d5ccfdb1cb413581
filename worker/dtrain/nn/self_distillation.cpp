#include "dtrain/nn/self_distillation.h"

#include <limits>

#include "dtrain/error.h"

namespace dtrain {

DinoTargets::DinoTargets(std::int64_t prototypes, Group group, double center_momentum)
    : center(register_buffer("center", at::zeros({prototypes}))),
      group_(std::move(group)),
      center_momentum_(center_momentum) {}

at::Tensor DinoTargets::forward(const at::Tensor& teacher_scores, double temperature) {
  return forward_at(teacher_scores, at::scalar_tensor(temperature, at::kDouble));
}

at::Tensor DinoTargets::forward_at(const at::Tensor& teacher_scores,
                                   const at::Tensor& temperature) {
  const at::NoGradGuard no_grad;
  const at::Tensor scores = teacher_scores.to(at::kFloat);
  at::Tensor targets = ((scores - center) / temperature).softmax(-1);
  const at::Tensor rows = scores.flatten(0, 1);
  const at::Tensor sums =
      at::cat({rows.sum(0, false, at::kDouble), rows.new_full({1}, rows.size(0), at::kDouble)});
  group_.all_reduce(sums);
  center.lerp_((sums.slice(0, 0, -1) / sums[-1].clamp_min(1)).to(at::kFloat), 1 - center_momentum_);
  return targets;
}

at::Tensor sinkhorn_targets(const at::Tensor& teacher_scores, const Group& group, double epsilon,
                            int rounds) {
  const at::NoGradGuard no_grad;
  // Constant factors cancel in the last division, so the usual ones are left out.
  const at::Tensor plan = (teacher_scores.to(at::kDouble) / epsilon).exp_();
  for (int round = 0; round < rounds; ++round) {
    const at::Tensor load = plan.sum(1, /*keepdim=*/true);
    group.all_reduce(load);
    plan.div_(load.clamp_min_(std::numeric_limits<double>::min()));
    plan.div_(plan.sum(2, /*keepdim=*/true));
  }
  return plan.to(at::kFloat);
}

at::Tensor cross_view_loss(const at::Tensor& student_scores, const at::Tensor& targets,
                           double temperature) {
  const std::int64_t views = student_scores.size(0);
  if (views < 2 || targets.size(0) > views)
    throw InputError("the student needs at least two views, and all of the teacher's");
  const at::Tensor log_chances = (student_scores.to(at::kFloat) / temperature).log_softmax(-1);
  const at::Tensor of_other_views = log_chances.sum(0) - log_chances.narrow(0, 0, targets.size(0));
  return (targets * of_other_views).sum() / -(targets.size(0) * (views - 1));
}

}  // namespace dtrain
