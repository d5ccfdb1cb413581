#pragma once

#include <sys/types.h>

#include <functional>

#include "dtrain/files.h"

namespace dtrain::launch {

/// Owns a node's keeper. It is forked without exec, so create it before any thread or event loop.
class KeeperProcess {
 public:
  /// With `rank_main`, the first template is a copy of this process as it is now, and each rank
  /// that it forks runs that function, which must not return.
  explicit KeeperProcess(const std::function<void()>& rank_main = {});

  /// Cuts the lifeline and waits, for a bounded time, until the keeper has killed what was left.
  ~KeeperProcess();

  KeeperProcess(const KeeperProcess&) = delete;
  KeeperProcess& operator=(const KeeperProcess&) = delete;

  /// A descriptor for talking to the keeper.
  UniqueFd connect() const;

 private:
  pid_t pid_ = 0;
  UniqueFd lifeline_;
};

}  // namespace dtrain::launch
