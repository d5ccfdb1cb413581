#pragma once

#include <functional>
#include <string>
#include <vector>

#include "dtrain/files.h"
#include "runtime/checkpoint/manifest.h"
#include "runtime/connection.h"

// One rank's share of the state, as a safetensors file whose metadata places each piece. A snapshot
// in memory is such a file, and so is each file of a checkpoint.
namespace dtrain::runtime {

struct Piece {
  std::string name;
  TensorType type;
  Region region;
  /// Another node holds the same bytes and writes them to the disk. Ours serve only a restart.
  bool is_spare = false;
  /// It is a part of a tensor that every node holds whole, each cut in its own way.
  bool is_shared = false;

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

/// Which pieces of a snapshot are meant.
enum class Selection {
  kAll,
  kStored,  ///< What this node adds to a checkpoint.
  kOwn,     ///< What would be lost with this node.
  kShared,
  kOwnAndShared,
};

/// Some pieces of a snapshot that a rank has written. Its methods throw std::runtime_error.
class RankFile {
 public:
  RankFile(int rank, const fs::path& path, Selection selection = Selection::kAll);

  /// Places the pieces, for reading them where they are.
  Manifest index() const;

  /// The size of a file that has just these pieces.
  std::uint64_t bytes_to_store() const { return stored_layout_.bytes; }

  /// Gives `write` the content of that file, and returns its part of a checkpoint's manifest.
  Manifest copy_to(const ByteSink& write) const;

  /// Sends the same content without reading it.
  void send_to(Connection& peer) const;

 private:
  std::string name_;
  UniqueFd file_;
  std::uint64_t bytes_ = 0;
  std::vector<Piece> pieces_;
  std::vector<std::uint64_t> positions_;
  RankFileLayout stored_layout_;
};

}  // namespace dtrain::runtime
