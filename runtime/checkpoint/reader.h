#pragma once

#include <functional>
#include <memory>
#include <span>

#include "dtrain/files.h"
#include "runtime/checkpoint/manifest.h"

namespace dtrain::runtime {

/// The files of one checkpoint or snapshot, wherever they are. They go by `StoredFile::path`.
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

/// Reads any part of any tensor, however the ranks that saved it had cut it. It opens only the
/// files that hold that part, reads only the blocks that do, and checks each. Its methods throw as
/// CheckpointFiles::read does.
class CheckpointReader {
 public:
  CheckpointReader(Manifest manifest, std::unique_ptr<CheckpointFiles> files);

  const CheckpointInfo& info() const { return manifest_.info; }

  /// Null if there is no such tensor.
  const TensorType* find(const std::string& name);
  /// Throws std::out_of_range if there is none.
  const TensorType& type_of(const std::string& name);
  /// What a rank keeps for itself is listed only if `prefix` names that rank.
  std::map<std::string, TensorType> list(const std::string& prefix);

  /// Fills `bytes`, which has the size of `region`, from pieces that cover it exactly.
  void read(const std::string& name, const Region& region, std::span<char> bytes);

  /// A whole tensor without a copy, if it is one piece of a local file; else null. Writing to the
  /// memory does not change the file.
  std::shared_ptr<char> map(const std::string& name);

 private:
  using Placements = std::vector<Placement>;
  struct Tensor {
    const TensorType* type = nullptr;
    std::vector<const Placements*> groups;
  };

  void add_group(const TensorGroup& group, const Placements& placements);
  void index_rank_in(const std::string& name);
  std::vector<const Placement*> find_pieces(const Tensor& tensor, const Region& region);
  const FileIndex& index_of(const std::string& file);
  std::uint64_t position_of(const std::string& name, const Placement& placement);
  void read_checked(const std::string& file, const FileChecksums& sums, std::uint64_t position,
                    std::span<char> bytes);
  void read_blocks(const std::string& path, const FileChecksums& sums, std::uint64_t first,
                   std::span<char> bytes);

  Manifest manifest_;
  std::unique_ptr<CheckpointFiles> files_;
  std::map<std::string, Tensor> tensors_;
  std::multimap<int, std::string> files_of_unindexed_ranks_;
  // The tensors of a group are nearly always asked for the same region.
  std::map<const Placements*, std::pair<Region, std::vector<const Placement*>>> last_found_;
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
