#pragma once

#include <functional>
#include <string>
#include <vector>

#include "dtrain/files.h"
#include "runtime/checkpoint/manifest.h"

// One rank's share of the state, as a safetensors file whose metadata places each piece. A snapshot
// in memory is such a file, and so is each file of a checkpoint.
namespace dtrain::runtime {

struct Piece {
  std::string name;
  TensorType type;
  Region region;
  /// Another node holds the same bytes and writes them to the disk. Ours serve only a restart.
  bool is_spare = false;

  bool operator==(const Piece&) const = default;
};

struct RankFileLayout {
  std::string header;
  std::vector<std::uint64_t> positions;  ///< Of each piece, in the order in which they were given.
  std::uint64_t bytes = 0;
};

RankFileLayout lay_out(const std::vector<Piece>& pieces);

/// "rank-00003.safetensors".
std::string rank_file_name(int rank);

/// A snapshot that a rank has written. Its methods throw std::runtime_error.
class RankFile {
 public:
  RankFile(int rank, const fs::path& path);

  /// Places all of its pieces, for reading them where they are.
  Manifest index() const;

  /// The size of what `copy_to` gives.
  std::uint64_t bytes_to_store() const { return stored_layout_.bytes; }

  /// Gives `write` the content of this rank's file in a checkpoint, which leaves out the spare
  /// pieces. Returns that file's part of the manifest.
  Manifest copy_to(const std::function<void(std::string_view)>& write) const;

 private:
  std::string name_;
  UniqueFd file_;
  std::uint64_t bytes_ = 0;
  std::vector<Piece> pieces_;
  std::vector<std::uint64_t> positions_;
  RankFileLayout stored_layout_;
};

}  // namespace dtrain::runtime
