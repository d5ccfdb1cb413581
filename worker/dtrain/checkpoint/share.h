#pragma once

#include <span>

#include "dtrain/checkpoint/training_state.h"
#include "runtime/snapshot/share.h"

namespace dtrain::detail {

/// What one rank copies in a snapshot.
class Share {
 public:
  Share(const std::vector<HeldTensor>& state, const runtime::Peers& peers);

  const std::vector<runtime::Piece>& pieces() const { return pieces_; }

  /// Copies each piece to its place. Returns the key of a parameter that is not finite, if it meets
  /// one; the copy is then incomplete.
  std::optional<std::string> copy_to(const std::vector<std::span<char>>& places) const;

  /// The same check for the small parameters that a peer copies, so that the rank on which one of
  /// them went wrong is named.
  std::optional<std::string> check_the_rest() const;

 private:
  struct Source {
    std::string key;
    at::Tensor values;  // of one dimension
    bool must_be_finite = false;
  };

  std::vector<runtime::Piece> pieces_;
  std::vector<Source> sources_;
  std::vector<Source> left_to_peers_;
};

}  // namespace dtrain::detail
