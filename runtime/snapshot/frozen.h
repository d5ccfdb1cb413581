#pragma once

#include "runtime/snapshot/share.h"

namespace dtrain::runtime {

/// Sorts a rank's pieces into those that each snapshot copies, and frozen files that all snapshots
/// share. It goes by fingerprints, and does no I/O.
///
/// A tensor that may be frozen begins so, and thaws when it changes. It freezes again once it is
/// the same in some checkpoints, which must be twice as many each time.
class FrozenSets {
 public:
  struct Set {
    std::string digest;  ///< Of its pieces and their content, so a restart finds the same.
    std::vector<std::size_t> pieces;
  };

  /// What it knows of a tensor stays, if the new share has that too.
  void follow(const Share& share);

  /// The tensors whose fingerprints `update` needs.
  std::vector<std::size_t> to_watch(bool is_for_disk) const;
  /// Returns whether the sets have changed.
  bool update(const Share& share, const Share::Fingerprints& found, bool is_for_disk);
  /// Whether the sets still hold what those fingerprints are of.
  bool are_current(const Share::Fingerprints& found) const;

  const std::vector<Set>& sets() const { return sets_; }
  /// The pieces that are in no set.
  const std::vector<std::size_t>& changing() const { return changing_; }

 private:
  struct Record {
    std::size_t tensor = 0;
    std::optional<std::uint64_t> fingerprint;
    /// Those that froze together share a file, so that one which thaws has few copied again.
    std::optional<int> frozen_in;
    int thaws = 0;
    std::int64_t calm_saves = 0;
  };

  bool note(Record& record, std::uint64_t fingerprint, bool is_for_disk) const;
  void sort(const Share& share);

  std::map<std::pair<std::string, Region>, Record> records_;
  int round_ = 0;
  bool is_sorted_ = false;
  std::vector<Set> sets_;
  std::vector<std::size_t> changing_;
};

}  // namespace dtrain::runtime
