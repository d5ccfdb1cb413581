#pragma once

// These go to the OpenMP runtime that LibTorch has loaded, whichever that is. at::set_num_threads
// would change every thread's setting, and start a pool that a fork loses.
namespace dtrain::detail {

/// While it lives, operators called on this thread use no others.
class OneThread {
 public:
  OneThread();
  ~OneThread();
  OneThread(const OneThread&) = delete;
  OneThread& operator=(const OneThread&) = delete;

 private:
  int before_;
};

/// Ends the idle threads of operators, which start again when they are needed. GNU's runtime would
/// wait for them forever in a forked child.
void release_operator_threads();

}  // namespace dtrain::detail
