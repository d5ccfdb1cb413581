#include "dtrain/metrics/metric.h"

#include <cmath>
#include <limits>

#include <ATen/core/grad_mode.h>

namespace dtrain {
namespace {

/// [3, classes]: the right predictions, all predictions and all targets of each class.
at::Tensor count_by_class(const at::Tensor& scores, const at::Tensor& targets,
                          std::int64_t classes) {
  const at::Tensor predicted = scores.argmax(1);
  return at::stack(
      {at::bincount(targets.masked_select(predicted.eq(targets)), {}, classes).to(at::kDouble),
       at::bincount(predicted, {}, classes).to(at::kDouble),
       at::bincount(targets, {}, classes).to(at::kDouble)});
}

/// Each class's right predictions over a blend of its predictions and its targets.
Metric macro_average(std::int64_t classes, double weight_of_targets) {
  return {{3, classes},
          [classes](const at::Tensor& scores, const at::Tensor& targets) {
            return count_by_class(scores, targets, classes);
          },
          [weight_of_targets](const at::Tensor& sums) {
            const at::Tensor shares =
                (sums[0] / at::lerp(sums[1], sums[2], weight_of_targets)).nan_to_num(0);
            return shares.masked_select(sums[1] + sums[2] > 0).mean().item<double>();
          }};
}

}  // namespace

Metric::Metric(at::IntArrayRef shape, Count count, Conclude conclude)
    : sums_(at::zeros(shape, at::kDouble)),
      count_(std::move(count)),
      conclude_(std::move(conclude)) {}

void Metric::update(const at::Tensor& outputs, const at::Tensor& targets) {
  if (outputs.numel() == 0) return;
  const at::NoGradGuard no_grad;
  const at::Tensor counted = count_(outputs, targets);
  sums_ = sums_.to(counted.device()) + counted;
}

at::Tensor Metric::totals(const Group& group) const {
  const at::Tensor all = sums_.clone();
  group.all_reduce(all);
  return all.cpu();
}

Metric mean_of(Metric::Count per_sample) {
  return {
      {2},
      [per_sample = std::move(per_sample)](const at::Tensor& outputs, const at::Tensor& targets) {
        const at::Tensor values = per_sample(outputs, targets).to(at::kDouble);
        return at::stack({values.sum(), values.new_full({}, values.numel())});
      },
      [](const at::Tensor& sums) { return (sums[0] / sums[1]).item<double>(); }};
}

Metric ratio_of_sums(std::function<double(double)> then) {
  return {{2},
          [](const at::Tensor& outputs, const at::Tensor& targets) {
            return at::stack({outputs.sum(at::kDouble), targets.sum(at::kDouble)});
          },
          [then = std::move(then)](const at::Tensor& sums) {
            return then((sums[0] / sums[1]).item<double>());
          }};
}

Metric cross_entropy() {
  return mean_of([](const at::Tensor& scores, const at::Tensor& targets) {
    return at::cross_entropy_loss(scores.to(at::kDouble), targets, {}, at::Reduction::None);
  });
}

Metric accuracy() {
  return mean_of([](const at::Tensor& scores, const at::Tensor& targets) {
    return scores.argmax(1).eq(targets);
  });
}

Metric top_k_accuracy(std::int64_t k) {
  return mean_of([k](const at::Tensor& scores, const at::Tensor& targets) {
    return std::get<1>(scores.topk(std::min(k, scores.size(1)), 1)).eq(targets.unsqueeze(1)).any(1);
  });
}

Metric confusion_matrix(std::int64_t classes) {
  return {{classes, classes},
          [classes](const at::Tensor& scores, const at::Tensor& targets) {
            return at::bincount((targets * classes) + scores.argmax(1), {}, classes * classes)
                .view({classes, classes});
          },
          [](const at::Tensor& sums) { return (sums.trace() / sums.sum()).item<double>(); }};
}

Metric precision(std::int64_t classes) { return macro_average(classes, 0); }
Metric recall(std::int64_t classes) { return macro_average(classes, 1); }
Metric f1(std::int64_t classes) { return macro_average(classes, 0.5); }

void RunningAverage::update(double sum, std::int64_t samples) {
  pending_.insert(pending_.end(), {sum, static_cast<double>(samples)});
}

double RunningAverage::compute(const Group& group) {
  double average = std::numeric_limits<double>::quiet_NaN();
  if (pending_.empty()) return average;
  group.all_reduce(at::from_blob(pending_.data(), {std::ssize(pending_)}, at::kDouble));
  for (std::size_t i = 0; i < pending_.size(); i += 2) {
    if (pending_[i + 1] == 0) continue;
    const double mean = pending_[i] / pending_[i + 1];
    average = std::isnan(average) ? mean : (decay_ * average) + ((1 - decay_) * mean);
  }
  pending_ =
      group.rank() == 0 && !std::isnan(average) ? std::vector{average, 1.0} : std::vector{0.0, 0.0};
  return average;
}

TensorMap RunningAverage::state_dict() const {
  return {{"pending", at::tensor(pending_, at::kDouble)}};
}

void RunningAverage::load_state_dict(const TensorMap& state) {
  const at::Tensor saved = state.at("pending").contiguous();
  pending_.assign(saved.const_data_ptr<double>(), saved.const_data_ptr<double>() + saved.numel());
}

}  // namespace dtrain
