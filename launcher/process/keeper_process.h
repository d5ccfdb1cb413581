#pragma once

#include <functional>
#include <thread>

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

  /// A descriptor for talking to the keeper. If the keeper is killed and this process is a
  /// subreaper, the other end closes only once all that the ranks left behind has been killed.
  UniqueFd connect() const;

 private:
  UniqueFd lifeline_;
  std::thread reaper_;
};

}  // namespace dtrain::launch
