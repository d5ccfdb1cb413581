#pragma once

#include <chrono>

#include "runtime/checkpoint/reader.h"
#include "runtime/session/ownership.h"
#include "runtime/snapshot/share.h"

namespace dtrain::runtime {

/// What a language brings to a Session: its objects, as pieces. No method may be a collective of
/// the session's own.
class State {
 public:
  virtual ~State() = default;

  /// Only rank 0 is asked, once, before anything is restored.
  virtual Training identify() = 0;

  /// Whether `load` would take it. Only rank 0 is asked, and nothing may change.
  virtual bool fits(CheckpointReader /*reader*/, const std::string& /*name*/) { return true; }
  /// Throws InputError if it does not fit. `name` is what a message calls it.
  virtual void load(CheckpointReader reader, const std::string& name) = 0;

  struct Listing {
    /// Nothing if they are those of the last time.
    std::optional<std::vector<HeldTensor>> tensors;
    Share::Memory memory;  ///< It must stay valid until `release`.
  };
  /// With `divides`, what all ranks hold alike is marked so.
  virtual Listing list(bool divides) = 0;
  virtual void release() = 0;
  virtual bool can_keep_apart() const { return false; }

  // The next methods are for tensors on a GPU, which go by their places in the listing.
  struct Inspection {
    std::vector<std::uint64_t> fingerprints;
    std::optional<std::string> not_finite;
    std::chrono::duration<double> waiting{};  ///< For the work that the GPU had before.
  };
  /// Only with `checks` does it look for one that is not finite.
  virtual Inspection inspect_on_device(const std::vector<std::size_t>& tensors, bool checks) = 0;
  virtual void read_from_device(Share::Origin from, std::span<char> bytes) = 0;

  /// Begins to copy the pieces that have places, and to take the fingerprints of `replicas`.
  virtual void begin_device_copy(const Share& share, const Share::Places& places,
                                 std::span<char> slot,
                                 const std::vector<std::size_t>& replicas) = 0;
  struct DeviceCopy {
    std::optional<std::string> not_finite;
    bool is_whole = true;
    std::vector<std::uint64_t> fingerprints;
  };
  /// If `overlaps`, this comes from another thread while the program goes on.
  virtual DeviceCopy await_device_copy() = 0;
  virtual bool overlaps() const { return false; }
  /// Follows that. Returns the time for which the copy held up a GPU.
  virtual std::chrono::duration<double> end_device_copy() { return {}; }
  /// The slots are about to be unmapped.
  virtual void forget_slots() {}

  /// For a session without a folder, which copies nothing.
  virtual std::optional<std::string> find_not_finite() { return std::nullopt; }
  /// A tensor's name as the language writes it.
  virtual std::string show(const std::string& name) const = 0;

  /// This rank's metrics, on their way to rank 0: those up to the last call or listing, or `all`.
  virtual std::string take_lines(bool /*all*/) { return ""; }
  /// On rank 0, by rank. Ranks that have none are left out.
  virtual void write_lines(const std::map<int, std::string>& /*lines*/) {}
};

}  // namespace dtrain::runtime
