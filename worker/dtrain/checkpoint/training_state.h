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

/// The things that make up a training run, by name. Each is held by reference, and every rank must
/// track the same ones. A name becomes a file's name: letters, digits, `_` and `-`.
class TrainingState {
 public:
  /// Its parameters, and the buffers of every rank.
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

  /// Everything, on rank 0, under keys such as `model/fc1.weight` and `ranks/1/random/state`. They
  /// are not copies. A collective.
  TensorMap capture(const Group& group) const;

  /// From what `capture` gave on `saved_ranks` ranks. Throws InputError if that does not fit.
  void restore(const Group& group, const TensorMap& saved, int saved_ranks);

  /// The name of a parameter that holds an infinity or a NaN; empty if none does.
  std::string find_non_finite_parameter() const;

 private:
  struct Item {
    std::string name;
    StateScope scope;
    std::function<TensorMap()> save;
    std::function<void(const TensorMap&)> load;
  };

  void add(Item item);
  TensorMap parameters() const;

  std::vector<Item> items_;
  std::vector<std::pair<std::string, torch::nn::Module*>> modules_;
};

}  // namespace dtrain
