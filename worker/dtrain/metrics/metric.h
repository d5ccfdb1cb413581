#pragma once

#include <functional>
#include <vector>

#include "dtrain/distributed/group.h"
#include "dtrain/tensors.h"

namespace dtrain {

/// A figure that is exact over all ranks, because it is computed from sums. Ranks may update it
/// any number of times each, or never.
class Metric {
 public:
  /// A batch's contribution to the sums. It is not called for an empty batch.
  using Count = std::function<at::Tensor(const at::Tensor& outputs, const at::Tensor& targets)>;
  using Conclude = std::function<double(const at::Tensor& sums)>;

  /// The sums are float64, of the given shape.
  Metric(at::IntArrayRef shape, Count count, Conclude conclude);

  void update(const at::Tensor& outputs, const at::Tensor& targets);
  void reset() { sums_ = at::zeros_like(sums_); }

  /// These two are collectives, and change nothing.
  at::Tensor totals(const Group& group = world()) const;
  double compute(const Group& group = world()) const { return conclude_(totals(group)); }

  /// Tells a Checkpointer to add up the ranks' states if their number changes.
  static constexpr bool kIsSummed = true;
  TensorMap state_dict() const { return {{"sums", sums_}}; }
  void load_state_dict(const TensorMap& state) {
    sums_ = at::empty_like(sums_).copy_(state.at("sums"));
  }

 private:
  at::Tensor sums_;
  Count count_;
  Conclude conclude_;
};

using Metrics = std::map<std::string, Metric>;

/// The mean of a value that `per_sample` gives for each sample.
Metric mean_of(Metric::Count per_sample);

/// The sum of the outputs over the sum of the targets, such as of losses over their weights.
Metric ratio_of_sums(std::function<double(double)> then = std::identity());

// For these, outputs are [samples, classes] scores and targets are class indices.
Metric cross_entropy();
Metric accuracy();
Metric top_k_accuracy(std::int64_t k);

/// Its `totals` have a row for each true class and a column for each predicted one. It computes
/// the accuracy.
Metric confusion_matrix(std::int64_t classes);

// The plain mean over the classes that occur as a target or as a prediction, as scikit-learn's
// average="macro".
Metric precision(std::int64_t classes);
Metric recall(std::int64_t classes);
Metric f1(std::int64_t classes);

/// An exponential moving average of a per-step mean over all ranks: the first value as it is, then
/// `decay` times the old plus the rest times the new. Updating needs no collective, but every rank
/// must do it equally often.
class RunningAverage {
 public:
  explicit RunningAverage(double decay = 0.98) : decay_(decay) {}

  /// `sum` is over this rank's `samples`, of which there may be none.
  void update(double sum, std::int64_t samples = 1);

  /// A collective. NaN until there has been a sample.
  double compute(const Group& group = world());

  static constexpr bool kIsSummed = true;
  TensorMap state_dict() const;
  void load_state_dict(const TensorMap& state);

 private:
  double decay_;
  // Pairs of a sum and a count, which add up across ranks. The first stands for the average so far.
  std::vector<double> pending_;
};

}  // namespace dtrain
