#pragma once

#include <future>
#include <memory>

#include "dtrain/checkpoint/safetensors.h"
#include "dtrain/checkpoint/snapshot_memory.h"
#include "dtrain/formats/checkpoint_folder.h"

namespace dtrain::detail {

/// Rank 0's snapshots, in memory and on the disk. A snapshot is all tensors in the form of one
/// safetensors file, with the manifest in its metadata.
class Archive {
 public:
  struct Unpacked {
    formats::Manifest manifest;
    TensorMap tensors;  ///< Views of the snapshot.
  };

  static SafetensorsImage pack(const formats::Manifest& manifest, const TensorMap& tensors);
  static Unpacked unpack(std::string_view snapshot);

  Archive(const fs::path& folder, std::int64_t keep);

  bool has_memory() const { return memory_ != nullptr; }
  void remember(std::int64_t step, const SafetensorsImage& snapshot);

  /// Copies the snapshot and writes it in the background, after any earlier one.
  void write(const SafetensorsImage& snapshot);

  /// Waits for that. Returns the step of the latest checkpoint that is known to be on the disk.
  std::int64_t flush();

  /// The latest snapshot of either kind; empty if there is none. Throws InputError.
  std::string read_latest();

 private:
  formats::CheckpointFolder folder_;
  std::int64_t keep_;
  std::unique_ptr<SnapshotMemory> memory_;
  std::int64_t step_on_disk_ = 0;
  std::future<std::int64_t> writing_;
};

}  // namespace dtrain::detail
