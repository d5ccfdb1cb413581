#pragma once

#include "dtrain/runtime/stop_signals.h"
#include "python/native/object.h"
#include "runtime/snapshot/pacing.h"
#include "runtime/snapshot/storage.h"
#include "runtime/step_timer.h"

namespace dtrain::python {

/// The part of a Python Checkpointer that it has in common with the C++ one: storage, pacing,
/// signals and the launcher's view of its steps.
///
/// `submit` may come from a second thread, while the first calls only `end_step` and `begin_steps`.
class Session final : public Object, private runtime::Ranks {
 public:
  explicit Session(const Json& arguments);

  Json call(const std::string& name, const Json& arguments, const Callback& callback) override;

  /// Returns whether the ranks are to check in.
  bool end_step(std::int64_t step);

 private:
  using Clock = std::chrono::steady_clock;

  /// This rank's part of one of the tensors that Python has listed.
  struct Share {
    std::size_t tensor = 0;
    std::size_t first_byte = 0;
    bool must_be_finite = false;
  };

  int rank() const override { return rank_; }
  int size() const override { return size_; }
  std::vector<std::string> all_gather(const std::string& bytes) override;
  std::string broadcast(const std::string& bytes) override;

  runtime::CheckpointStorage& storage();
  Json restore(const Callback& callback);
  void begin_steps(std::int64_t step);
  Json vote();
  Json decide(const Json& arguments);
  void plan(const Json& tensors);
  Json begin(std::int64_t step, bool is_for_disk);
  Json describe_shares();
  Json copy(const std::uintptr_t* addresses);
  void note_snapshot(const Json& arguments);
  void wait_for_disk();

  int rank_;
  int size_;
  fs::path folder_;
  std::int64_t keep_;
  const Callback* callback_ = nullptr;  // during a restore
  runtime::Pacing pacing_;
  runtime::StepTimer timer_;
  std::optional<detail::StopSignals> signals_;
  std::unique_ptr<runtime::CheckpointStorage> storage_;

  std::size_t tensor_count_ = 0;
  std::vector<runtime::Piece> pieces_;  // These three go together.
  std::vector<Share> shares_;
  runtime::CheckpointStorage::Places places_;
  runtime::CheckpointInfo info_;
  bool is_for_disk_ = false;
};

}  // namespace dtrain::python
