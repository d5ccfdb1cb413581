#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <string>

#include "dtrain/data/loader.h"
#include "dtrain/metrics/metric.h"

namespace dtrain {

/// Runs without gradients, on this rank's device, and must not be a collective.
using Predict = std::function<at::Tensor(const at::Tensor& inputs)>;

struct EvaluateOptions {
  std::int64_t batch_size = 128;          ///< Of all ranks together.
  std::int64_t workers = 0;               ///< As in LoaderOptions.
  std::map<std::string, Metric> metrics;  ///< Besides loss and accuracy; each starts from zero.
};

struct Evaluation {
  double loss = 0;      ///< For classes, the mean cross-entropy.
  double accuracy = 0;  ///< From 0 to 1; NaN if there are no classes.
  std::int64_t samples = 0;
  std::map<std::string, double> figures;  ///< What each further metric computes, and its totals.
  TensorMap totals;
};

/// Scores every sample of `data` exactly once, shared between the ranks without padding, and
/// returns the same figures on all of them. A collective.
Evaluation evaluate(const Predict& predict, const Dataset& data, const Group& group = world(),
                    const EvaluateOptions& options = {});

/// What a Metric is updated with.
struct Judged {
  at::Tensor outputs;
  at::Tensor targets;
};

/// The same for any named tensors, by `options.metrics` alone. One of them must be "loss".
Evaluation evaluate_batches(const std::function<Judged(const TensorMap&)>& judge,
                            const Dataset& data, const Group& group,
                            const EvaluateOptions& options);

namespace detail {
/// Goes through this rank's parts of `data` in order, without gradients. Some may be empty.
void for_each_batch(const Dataset& data, const Group& group, const EvaluateOptions& options,
                    const std::function<void(const LoadedTensors&)>& visit);
}  // namespace detail

struct KnnOptions {
  std::int64_t classes = 0;
  std::int64_t neighbours = 20;
  double temperature = 0.07;
};

/// A classifier from `features` alone, for `evaluate`: the nearest samples of `bank` vote, each
/// with the weight exp(cosine / temperature), as in DINO. Making it is a collective.
Predict knn_classifier(const Predict& features, const Dataset& bank, const KnnOptions& knn,
                       const Group& group = world(), const EvaluateOptions& options = {});

}  // namespace dtrain
