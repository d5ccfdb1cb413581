#pragma once

#include <functional>
#include <string>
#include <vector>

#include <torch/nn/module.h>
#include <torch/optim/optimizer.h>

#include "dtrain/distributed/group.h"
#include "dtrain/tensors.h"

namespace dtrain {

template <class Object>
concept Stateful = requires(Object& object, const TensorMap& state) {
  { object.state_dict() } -> std::convertible_to<TensorMap>;
  object.load_state_dict(state);
};

/// What a piece of state means when ranks differ, or their number changes.
enum class StateScope {
  kShared,   ///< The same on every rank; rank 0's is saved.
  kPerRank,  ///< Each rank's is saved. A rank that did not exist then keeps what it has.
  kSummed,   ///< Each rank's is saved. On another number of ranks, rank 0 gets their sum.
};

namespace detail {

class SavedState;

/// What a rank holds of one tensor of the state.
struct HeldTensor {
  enum class Holders {
    kAllAlike,     ///< All ranks hold the same by construction, so any of them can save any part.
    kFirstCounts,  ///< All hold one, and the first rank's is saved.
    kThisRank,
  };

  std::string key;
  TensorPart part;
  Holders holders = Holders::kThisRank;
  bool must_be_finite = false;
};

}  // namespace detail

/// The things that make up a training run, by name. Each is held by reference, and every rank must
/// track the same ones. A name has only letters, digits, `_` and `-`.
class TrainingState {
 public:
  /// Its parameters, which must be the same on every rank, and the buffers of every rank.
  void track(const std::string& name, torch::nn::Module& module);

  /// SGD, Adam or AdamW, sharded or not, with its learning rates. Its parameters must belong to
  /// tracked modules.
  void track(const std::string& name, torch::optim::Optimizer& optimizer);

  void track(const std::string& name, at::Generator generator);

  /// Such as a DataLoader, a LossScaler or a Metric. What `load_state_dict` is given is only lent.
  template <Stateful Object>
  void track(
      const std::string& name, Object& object, StateScope scope = requires {
        Object::kIsSummed;
      } ? StateScope::kSummed : StateScope::kShared) {
    add({name, scope, [&object] { return object.state_dict(); },
         [&object](const TensorMap& state) { object.load_state_dict(state); }});
  }

  template <Number Value>
  void track(const std::string& name, Value& value, StateScope scope = StateScope::kShared) {
    using Wide = std::conditional_t<std::integral<Value>, std::int64_t, double>;
    add({name, scope,
         [&value] {
           return TensorMap{{"value", at::tensor(static_cast<Wide>(value),
                                                 c10::CppTypeToScalarType<Wide>::value)}};
         },
         [&value](const TensorMap& state) {
           value = static_cast<Value>(state.at("value").item<Wide>());
         }});
  }

  /// Of the tracked modules, by names such as `model.fc1.weight`.
  TensorMap parameters() const;

  /// The name of a parameter that holds an infinity or a NaN; empty if none does.
  std::string find_non_finite_parameter() const;

  /// This rank's part of everything, under keys such as `model/fc1.weight` and
  /// `ranks/1/random/state`. They are not copies.
  std::vector<detail::HeldTensor> held_tensors(int rank) const;

  /// Reads only what this rank needs of what `saved_ranks` ranks saved. Throws InputError if that
  /// does not fit.
  void load(const Group& group, detail::SavedState& saved, int saved_ranks);

 private:
  struct Item {
    std::string name;
    StateScope scope;
    std::function<TensorMap()> save;
    std::function<void(const TensorMap&)> load;
    // Modules and optimizers are large, so they are saved and loaded in parts, where they are.
    std::function<std::vector<detail::HeldTensor>()> held;
    std::function<void(detail::SavedState&)> load_in_place;
  };

  void add(Item item);

  std::vector<Item> items_;
  std::vector<std::pair<std::string, torch::nn::Module*>> modules_;
};

}  // namespace dtrain
