#include "dtrain/nn/momentum_teacher.h"

#include <algorithm>
#include <cmath>
#include <numbers>
#include <unordered_set>

#include "dtrain/checkpoint/state_dict.h"
#include "dtrain/error.h"
#include "dtrain/nn/dropout.h"
#include "dtrain/nn/sync_batch_norm.h"
#include "dtrain/text.h"

namespace dtrain {
namespace {

void blend(const std::vector<at::Tensor>& into, const std::vector<at::Tensor>& from,
           const at::Tensor& share) {
  std::unordered_set<const void*> done;  // tied weights are listed twice
  for (std::size_t i = 0; i < into.size(); ++i) {
    if (!into[i].defined() || !done.insert(into[i].unsafeGetTensorImpl()).second) continue;
    into[i].is_floating_point() ? into[i].lerp_(from[i], share.to(into[i].options()))
                                : into[i].copy_(from[i]);
  }
}

void adapt_dropout(torch::nn::Module& teacher, const torch::nn::Module& student) {
  const auto students_parts = student.named_modules();
  for (const auto& part : teacher.named_modules()) {
    auto* const dropout = part.value()->as<Dropout>();
    if (dropout == nullptr) continue;
    if (dropout->unit == Dropout::Unit::kSample) dropout->rate = 0;
    // Whoever saves the student's generator has then saved the teacher's too.
    const auto* const twin = students_parts.find(part.key());
    const auto* const original = twin != nullptr ? (*twin)->as<Dropout>() : nullptr;
    if (original != nullptr && !dropout->generator) dropout->generator = original->generator;
  }
}

}  // namespace

MomentumTeacher::MomentumTeacher(std::shared_ptr<torch::nn::Module> student,
                                 std::shared_ptr<torch::nn::Module> teacher,
                                 const TeacherOptions& options, const Group& group)
    : student_(std::move(student)), teacher_(std::move(teacher)), options_(options) {
  if (student_ == teacher_) throw InputError("a momentum teacher must be a model of its own");
  teacher_->to(group.device());
  load_state_dict(*teacher_, state_dict(*student_), "the student");
  if (const fs::path& file = options_.weights; !file.empty())
    load_state_dict(*teacher_, detail::read_weights(file, "teacher"), printable(file.native()));
  for (const at::Tensor& parameter : teacher_->parameters()) parameter.set_requires_grad(false);
  adapt_dropout(*teacher_, *student_);
  convert_sync_batchnorm(*teacher_, group);
  teacher_->train(options_.buffers == TeacherBuffers::kOwn);
}

double MomentumTeacher::momentum(std::int64_t step) const {
  const double done =
      std::min(static_cast<double>(step) / static_cast<double>(options_.total_steps), 1.0);
  return std::lerp(options_.momentum, options_.final_momentum.value_or(options_.momentum),
                   (1 - std::cos(std::numbers::pi * done)) / 2);
}

void MomentumTeacher::update(std::int64_t step) {
  blend_in(at::scalar_tensor(1 - momentum(step), at::kDouble));
}

void MomentumTeacher::blend_in(const at::Tensor& students_share) {
  const at::NoGradGuard no_grad;
  blend(teacher_->parameters(), student_->parameters(), students_share);
  if (options_.buffers == TeacherBuffers::kOwn) return;
  blend(teacher_->buffers(), student_->buffers(),
        options_.buffers == TeacherBuffers::kCopy ? at::ones_like(students_share) : students_share);
}

}  // namespace dtrain
