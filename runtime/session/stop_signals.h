#pragma once

namespace dtrain::runtime {

/// While one of these lives, SIGTERM, SIGINT, SIGHUP and SIGUSR1 are only noted. The exception is a
/// signal by which the launcher ends an attempt that has failed: that kills at once.
class StopSignals {
 public:
  StopSignals();
  ~StopSignals();
  StopSignals(const StopSignals&) = delete;
  StopSignals& operator=(const StopSignals&) = delete;

  /// The signal that asks this rank to stop, or 0.
  static int pending();
  /// The ranks have stopped on it. It is forgotten when the last of these objects has gone.
  static void note_obeyed();
  /// 128 plus the last such signal that this rank got, or 0.
  static int exit_status();

  /// Whether SIGUSR1 has come since the last call.
  bool take_request_to_save();

 private:
  unsigned requests_seen_;
};

}  // namespace dtrain::runtime
