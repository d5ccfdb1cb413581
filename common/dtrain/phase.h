#pragma once

namespace dtrain {

/// What a rank is doing. A rank that is starting or saving may take as long as it needs; in any
/// other phase, silence counts towards --hang-timeout.
enum class Phase {
  kStarting,
  kJoining,
  kLoadingBatch,
  kForward,
  kBackward,
  kUpdating,
  kEvaluating,
  kSaving,
  kWaiting,
};

}  // namespace dtrain
