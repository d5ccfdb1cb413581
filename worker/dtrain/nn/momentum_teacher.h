#pragma once

#include <memory>
#include <optional>

#include <torch/nn/module.h>

#include "dtrain/distributed/group.h"
#include "dtrain/files.h"

namespace dtrain {

struct TeacherOptions {
  double momentum = 0.996;
  std::optional<double> final_momentum;  ///< Reached along a cosine at `total_steps`.
  std::int64_t total_steps = 1;
  TeacherBuffers buffers = TeacherBuffers::kOwn;
  fs::path weights;  ///< A safetensors file or checkpoint to start from, in place of the student.
};

/// Keeps `teacher`, a second instance of the student's architecture, at a moving average of the
/// student's weights. It is frozen, its BatchNorm is synchronised over `group`, and its stochastic
/// depth (each `Dropout` of whole samples) is switched off. Run it without gradients, and track it
/// in a Checkpointer like any module.
///
/// Make this after the student is wrapped, when all ranks have the same weights.
class MomentumTeacher {
 public:
  MomentumTeacher(std::shared_ptr<torch::nn::Module> student,
                  std::shared_ptr<torch::nn::Module> teacher, const TeacherOptions& options = {},
                  const Group& group = world());

  /// For `step`, which counts from 0.
  double momentum(std::int64_t step) const;

  /// After the optimizer's `step`.
  void update(std::int64_t step);

  /// The same with 1 less the momentum in a tensor on the device.
  void blend_in(const at::Tensor& students_share);

 private:
  std::shared_ptr<torch::nn::Module> student_;
  std::shared_ptr<torch::nn::Module> teacher_;
  TeacherOptions options_;
};

}  // namespace dtrain
