#pragma once

#include <string>
#include <vector>

namespace dtrain::runtime {

/// The ranks that save together, as LibTorch or Python reaches them. The last two are collectives.
class Ranks {
 public:
  virtual ~Ranks() = default;

  virtual int rank() const = 0;
  virtual int size() const = 0;

  virtual std::vector<std::string> all_gather(const std::string& bytes) = 0;
  /// Returns rank 0's.
  virtual std::string broadcast(const std::string& bytes) = 0;
};

}  // namespace dtrain::runtime
