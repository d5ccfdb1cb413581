#pragma once

#include <memory>
#include <unordered_map>

#include "dtrain/distributed/gradient_reducer.h"

namespace dtrain::detail {

/// Averages each gradient into the rank that updates it, and lets the whole go, while the backward
/// pass is still running. A rank so holds its shares and about one bucket.
class ShardedReducer {
 public:
  static std::shared_ptr<ShardedReducer> make(TrainableParameters parameters, Group group,
                                              const DdpOptions& options);

  /// The coming backward pass is reduced. The shares then hold its gradients, added to those of the
  /// passes since the last one that `ends_step`.
  void expect_backward(bool ends_step);

  /// After that pass. Throws InputError naming the parameters that it did not reach.
  void finish_backward();

  /// Forgets a pass that was cut off.
  void reset();

  /// This rank's share of a parameter's gradient; undefined if no rank used the parameter.
  at::Tensor share(const at::Tensor& parameter) const;

  /// Gives each parameter a whole gradient that is zero outside this rank's share.
  void pad_shares();

 private:
  class Hook;

  struct Bucket {
    std::vector<std::size_t> members;
    at::Tensor row;  ///< This rank's shares of them.
  };

  struct Flight {
    at::Tensor row;
    at::Tensor sent;
    at::Tensor received;
    c10::intrusive_ptr<c10d::Work> work;
  };

  ShardedReducer(TrainableParameters parameters, Group group, const DdpOptions& options);

  void on_gradient(std::size_t index);
  void send(const Bucket& bucket);
  void land();

  TrainableParameters parameters_;
  Group group_;
  DdpOptions options_;
  std::vector<Bucket> buckets_;
  std::unordered_map<const void*, std::size_t> index_of_;
  std::vector<at::Tensor> shares_;
  std::vector<bool> is_ready_;
  std::vector<std::int32_t> is_used_;
  std::size_t next_bucket_ = 0;
  Flight flight_;
  bool is_expected_ = false;
  bool adds_ = false;
  bool ends_step_ = true;
};

}  // namespace dtrain::detail
