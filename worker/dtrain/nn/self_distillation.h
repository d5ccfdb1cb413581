#pragma once

#include <torch/nn/module.h>

#include "dtrain/distributed/group.h"

// The losses of DINO and SwAV. Scores are [views, samples, prototypes]; the teacher's views are the
// first of the student's. The targets are collectives, and exact over uneven or empty shards.
namespace dtrain {

/// DINO's targets: the teacher's scores, centred and sharpened. Its buffer `center` then moves
/// towards the mean score of all ranks.
class DinoTargets : public torch::nn::Module {
 public:
  explicit DinoTargets(std::int64_t prototypes, Group group = world(),
                       double center_momentum = 0.9);

  at::Tensor forward(const at::Tensor& teacher_scores, double temperature);

  /// The same with a temperature that is on the device.
  at::Tensor forward_at(const at::Tensor& teacher_scores, const at::Tensor& temperature);

  at::Tensor center;

 private:
  Group group_;
  double center_momentum_;
};

/// SwAV's targets: for each view, the Sinkhorn-Knopp assignment that spreads all ranks' samples
/// evenly over the prototypes.
at::Tensor sinkhorn_targets(const at::Tensor& teacher_scores, const Group& group = world(),
                            double epsilon = 0.05, int rounds = 3);

/// The sum over this rank's samples of the mean cross-entropy between each target and the student's
/// other views.
at::Tensor cross_view_loss(const at::Tensor& student_scores, const at::Tensor& targets,
                           double temperature = 0.1);

}  // namespace dtrain
