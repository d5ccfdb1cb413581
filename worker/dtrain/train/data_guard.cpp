#include "dtrain/train/data_guard.h"

#include <algorithm>

#include <ATen/ATen.h>

#include "dtrain/error.h"
#include "dtrain/log/logger.h"
#include "dtrain/text.h"

namespace dtrain::detail {
namespace {

// No folder's name has this in it.
constexpr char kBetweenNames = '/';

[[noreturn]] void refuse_other_data(const std::string& difference) {
  throw InputError(
      strf("{}; undo that, or start a new run with model.weights set to this run's "
           "weights or to one of its checkpoints",
           difference));
}

}  // namespace

DataGuard::DataGuard(const TaskData& data, bool warns)
    : class_names_(data.train.identity().class_names), warns_(warns) {
  const std::string names = join(class_names_, std::string(1, kBetweenNames));
  state_ = {{"train", at::scalar_tensor(data.train.identity().fingerprint, at::kLong)},
            {"test", at::scalar_tensor(data.test->identity().fingerprint, at::kLong)},
            {"class_names", borrow_bytes(names).clone()}};
  if (data.validation)
    state_["validation"] = at::scalar_tensor(data.validation->identity().fingerprint, at::kLong);
}

void DataGuard::load_state_dict(const TensorMap& saved) const {
  if (saved.empty()) return;
  const std::vector<std::string> names = split(view_of(saved.at("class_names")), kBetweenNames);
  for (std::size_t number = 0; number < names.size(); ++number) {
    const auto now = std::ranges::find(class_names_, names[number]);
    if (now == class_names_.end() || std::cmp_equal(now - class_names_.begin(), number)) continue;
    refuse_other_data(
        strf("the class {} was number {} and is now number {}, because classes are "
             "numbered in the order of their folders' names",
             in_quotes(names[number]), number, now - class_names_.begin()));
  }
  const auto differs = [&](const char* part) { return !saved.at(part).equal(state_.at(part)); };
  if (differs("train"))
    refuse_other_data("the training data is not what the run began with: samples or labels differ");
  if (warns_ && names != class_names_)
    log_warning("classes of the data have new names, but the same numbers and pictures");
  for (const char* const part : {"validation", "test"}) {
    if (warns_ && saved.contains(part) && state_.contains(part) && differs(part))
      log_warning("the ", part,
                  " data has changed, so new scores cannot be compared with earlier ones");
  }
}

}  // namespace dtrain::detail
