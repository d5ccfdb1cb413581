#pragma once

namespace dtrain::detail {

/// While one of these lives, SIGTERM, SIGINT, SIGHUP and SIGUSR1 are only noted. The exception is a
/// signal by which the launcher ends an attempt that has failed: that kills at once.
class StopSignals {
 public:
  StopSignals();
  ~StopSignals();
  StopSignals(const StopSignals&) = delete;
  StopSignals& operator=(const StopSignals&) = delete;

  static bool ask_to_stop();
  static int exit_status();

  /// Whether SIGUSR1 has come since the last call.
  bool take_request_to_save();

 private:
  unsigned requests_seen_;
};

}  // namespace dtrain::detail
