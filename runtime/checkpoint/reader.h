#pragma once

#include <functional>
#include <memory>
#include <span>

#include "dtrain/files.h"
#include "runtime/checkpoint/manifest.h"

namespace dtrain::runtime {

/// The files of one checkpoint or snapshot, wherever they are.
class CheckpointFiles {
 public:
  virtual ~CheckpointFiles() = default;

  /// Fills `bytes`. Throws DamagedCheckpoint if the file is missing or too short, and another
  /// std::runtime_error if it cannot be read.
  virtual void read(const std::string& file, std::uint64_t position, std::span<char> bytes) = 0;

  /// Nothing if the file is on another machine.
  virtual std::optional<fs::path> path_of(const std::string& file) const = 0;
};

class LocalFiles final : public CheckpointFiles {
 public:
  explicit LocalFiles(const fs::path& folder);
  explicit LocalFiles(const std::map<std::string, fs::path>& paths);

  void read(const std::string& file, std::uint64_t position, std::span<char> bytes) override;
  std::optional<fs::path> path_of(const std::string& file) const override { return locate_(file); }

 private:
  std::function<fs::path(const std::string&)> locate_;
  std::string open_name_;
  UniqueFd open_file_;
};

/// Reads any part of any tensor, however the ranks that saved it had cut it. It reads only the
/// blocks that hold that part, and checks each. Its methods throw as CheckpointFiles::read does.
class CheckpointReader {
 public:
  CheckpointReader(Manifest manifest, std::unique_ptr<CheckpointFiles> files)
      : manifest_(std::move(manifest)), files_(std::move(files)) {}

  const Manifest& manifest() const { return manifest_; }

  /// Fills `bytes`, which has the size of `region`.
  void read(const std::string& name, const Region& region, std::span<char> bytes);

  /// A whole tensor without a copy, if it is one piece of a local file; else null. Writing to the
  /// memory does not change the file.
  std::shared_ptr<char> map(const std::string& name);

 private:
  void read_checked(const std::string& file, std::uint64_t position, std::span<char> bytes);
  void read_blocks(const std::string& file, std::uint64_t first, std::span<char> bytes);

  Manifest manifest_;
  std::unique_ptr<CheckpointFiles> files_;
  // Small tensors share blocks, so the last block that was needed only in part is kept.
  std::pair<std::string, std::uint64_t> cached_place_;
  std::string cached_block_;
};

/// "the checkpoint 'run/checkpoints/step-00000100'".
std::string name_of_checkpoint(const fs::path& path);

/// Calls `read`, and turns any failure but DamagedCheckpoint into an InputError or a PeerError that
/// calls the checkpoint `name`.
void reading(const std::string& name, const std::function<void()>& read);

}  // namespace dtrain::runtime
