#pragma once

#include <functional>
#include <string>
#include <vector>

#include "dtrain/files.h"
#include "runtime/checkpoint/file_name.h"
#include "runtime/checkpoint/manifest.h"
#include "runtime/ipc/connection.h"

// A part of one rank's share of the state, as a safetensors file whose metadata places each piece.
// A snapshot in memory is made of such files, and so is a checkpoint.
namespace dtrain::runtime {

/// Fills `bytes` from a file, or throws.
using ByteSource = std::function<void(std::uint64_t position, std::span<char> bytes)>;

struct RankFileLayout {
  std::string header;
  std::vector<std::uint64_t> positions;  ///< Of each piece, in the order in which they were given.
  std::uint64_t bytes = 0;
};

/// The file ends with `checksum_bytes`, if there are any.
RankFileLayout lay_out(const std::vector<Piece>& pieces, std::uint64_t checksum_bytes = 0);

/// The pieces that a file's header places, in the order of their names. Throws DamagedCheckpoint.
std::vector<PlacedPiece> read_pieces(const std::string& name, const ByteSource& source);

/// Which pieces of a snapshot are meant.
enum class Selection {
  kAll,
  kStored,  ///< What this node adds to a checkpoint.
  kOwn,     ///< What would be lost with this node.
  kShared,
  kOwnAndShared,
};

/// Some pieces of a snapshot's file. Its methods throw std::runtime_error.
class RankFile {
 public:
  RankFile(std::string id, ByteSource source, Selection selection);
  /// For a file in memory.
  RankFile(const std::string& id, const fs::path& path, Selection selection = Selection::kAll);

  const std::string& id() const { return id_; }

  /// Places the pieces, for reading them where they are.
  Manifest index() const;

  /// A frozen file is left out if none of its pieces is meant.
  bool is_needed() const;

  /// Sends a file that has just these pieces, without reading them. They must be in `memory`.
  std::uint64_t bytes_to_send() const { return lay_out(pieces()).bytes; }
  void send_to(Connection& peer, const MemoryFile& memory) const;

 private:
  friend class FileToStore;

  std::vector<Piece> pieces() const;

  std::string id_;
  ByteSource source_;
  std::vector<PlacedPiece> placed_;
};

/// The files of one rank's snapshot, by `FileName::id`.
using MemoryFiles = std::map<std::string, std::shared_ptr<MemoryFile>>;

/// Those that are needed. Their memory must stay while they are used.
std::vector<RankFile> open_files(const MemoryFiles& files, Selection selection);

/// A checkpoint's file that has just the pieces of a RankFile, and their checksums.
class FileToStore {
 public:
  explicit FileToStore(RankFile file);

  /// Frozen files with the same id have the same bytes.
  std::string id() const { return name_.id(); }
  std::uint64_t bytes() const { return layout_.bytes; }

  /// Gives `write` its content. The result has no path yet.
  StoredFile copy_to(const ByteSink& write) const;
  /// Its part of a checkpoint's manifest.
  Manifest index(const StoredFile& stored) const;

 private:
  RankFile file_;
  FileName name_;
  RankFileLayout layout_;
  std::uint64_t unchecked_bytes_ = 0;
  std::uint64_t checksum_bytes_ = 0;
};

}  // namespace dtrain::runtime
