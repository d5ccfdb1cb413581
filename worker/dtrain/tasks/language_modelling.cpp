#include <cmath>

#include "dtrain/nn/transformer.h"
#include "dtrain/tasks/built_in.h"

namespace dtrain::detail {
namespace {

/// Each token of a window but the last predicts the next, and every such pair counts alike.
class LanguageModelling final : public Task {
 public:
  explicit LanguageModelling(const TaskRequest& request)
      : gpt_(register_module("model", model_for(request, request.description.outputs))) {
    model = gpt_;
  }

  at::Tensor forward(const TensorMap& batch) override {
    return token_loss(scores(batch).flatten(0, 1),
                      batch.at(kTokens).slice(1, 1).to(at::kLong).flatten());
  }

  at::Tensor weight(const TensorMap& batch) const override {
    return batch.at(kTokens).slice(1, 1).ne(kNoToken).sum();
  }

  Metrics metrics() const override {
    return {{"loss", ratio_of_sums()},
            {"perplexity", ratio_of_sums([](double loss) { return std::exp(loss); })}};
  }

  /// The scores of the token that follows each window's inputs.
  at::Tensor predict(const TensorMap& batch) override {
    const at::Tensor last = batch.at(kTokens).slice(1, 0, -1).ne(kNoToken).sum(1) - 1;
    return scores(batch).index({at::arange(last.size(0), last.options()), last});
  }

 private:
  // What stands in for a missing token comes after the real ones, and so cannot affect them.
  at::Tensor scores(const TensorMap& batch) const {
    return gpt_->forward(batch.at(kTokens).slice(1, 0, -1).clamp_min(0));
  }

  std::shared_ptr<Classifier> gpt_;
};

}  // namespace

std::shared_ptr<Task> make_language_modelling(const TaskRequest& request) {
  return std::make_shared<LanguageModelling>(request);
}

}  // namespace dtrain::detail
