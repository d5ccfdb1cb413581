#include "runtime/checkpoint/reader.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <set>

#include "dtrain/error.h"
#include "dtrain/text.h"
#include "runtime/checkpoint/rank_file.h"

namespace dtrain::runtime {
namespace {

// This much is still in the cache when its checksum is computed.
constexpr std::uint64_t kBytesPerRead = 1 << 20;

const std::string& name_of(const PlacedPiece& placed) { return placed.piece.name; }

DamagedCheckpoint altered(const std::string& path) {
  return DamagedCheckpoint{printable(path) + " has been altered"};
}

}  // namespace

LocalFiles::LocalFiles(const fs::path& folder)
    : locate_([folder](const std::string& file) { return folder / file; }) {}

LocalFiles::LocalFiles(const std::map<std::string, fs::path>& paths)
    : locate_([paths](const std::string& file) { return paths.at(file); }) {}

void LocalFiles::read(const std::string& file, std::uint64_t position, std::span<char> bytes) {
  const fs::path path = locate_(file);
  if (file != open_name_) {
    if (!is_present(path)) throw DamagedCheckpoint(printable(file) + " is missing");
    open_file_ = open_file(path, O_RDONLY);
    open_name_ = file;
  }
  if (read_at(open_file_.get(), position, bytes, path) < bytes.size())
    throw DamagedCheckpoint(printable(file) + " is cut short");
}

CheckpointReader::CheckpointReader(Manifest manifest, std::unique_ptr<CheckpointFiles> files)
    : manifest_(std::move(manifest)), files_(std::move(files)) {
  for (const auto& [group, placements] : manifest_.groups) add_group(group, placements);
  for (const auto& [id, file] : manifest_.files) {
    if (const auto name = FileName::parse(id)) files_of_unindexed_ranks_.emplace(name->rank, id);
  }
}

void CheckpointReader::add_group(const TensorGroup& group, const Placements& placements) {
  for (const std::string& name : group.names) {
    Tensor& tensor = tensors_.try_emplace(name, Tensor{&group.type}).first->second;
    if (*tensor.type != group.type)
      throw DamagedCheckpoint(strf("its ranks disagree about the shape of {}", in_quotes(name)));
    tensor.groups.push_back(&placements);
  }
}

/// Adds what a rank keeps for itself, which only its own files list.
void CheckpointReader::index_rank_in(const std::string& name) {
  const std::optional<int> rank = rank_in_name(name);
  if (!rank) return;
  const auto [first, end] = files_of_unindexed_ranks_.equal_range(*rank);
  for (auto file = first; file != end; ++file) {
    for (const auto& [piece, position] : index_of(file->second).pieces) {
      if (rank_in_name(piece.name) != rank || piece.region != Region::all_of(piece.type)) continue;
      const auto [group, is_new] = manifest_.groups.try_emplace(
          {piece.type, {piece.name}}, Placements{{file->second, piece.region}});
      if (is_new) add_group(group->first, group->second);
    }
  }
  files_of_unindexed_ranks_.erase(first, end);
}

const TensorType* CheckpointReader::find(const std::string& name) {
  index_rank_in(name);
  const auto found = tensors_.find(name);
  return found == tensors_.end() ? nullptr : found->second.type;
}

const TensorType& CheckpointReader::type_of(const std::string& name) {
  index_rank_in(name);
  return *tensors_.at(name).type;
}

std::map<std::string, TensorType> CheckpointReader::list(const std::string& prefix) {
  index_rank_in(prefix);
  std::map<std::string, TensorType> found;
  for (auto entry = tensors_.lower_bound(prefix);
       entry != tensors_.end() && entry->first.starts_with(prefix); ++entry) {
    if (rank_in_name(entry->first) == rank_in_name(prefix))
      found.emplace_hint(found.end(), entry->first, *entry->second.type);
  }
  return found;
}

/// Those that may hold a part of `region`. Of replicas, the first counts.
std::vector<const Placement*> CheckpointReader::find_pieces(const Tensor& tensor,
                                                            const Region& region) {
  std::vector<const Placement*> pieces;
  std::set<Region> seen;
  for (const Placements* group : tensor.groups) {
    auto& [asked, found] = last_found_[group];
    if (std::exchange(asked, region) != region) {
      found.clear();
      for (const Placement& one : *group) {
        if (may_overlap(*tensor.type, one.region, region)) found.push_back(&one);
      }
    }
    std::ranges::copy_if(found, std::back_inserter(pieces),
                         [&](const Placement* one) { return seen.insert(one->region).second; });
  }
  return pieces;
}

const FileIndex& CheckpointReader::index_of(const std::string& file) {
  if (const auto known = manifest_.indexes.find(file); known != manifest_.indexes.end())
    return known->second;
  const StoredFile& stored = manifest_.files.at(file);
  FileIndex index{{stored.checksums_at, 0, stored.block_bytes}};
  if (stored.block_bytes > 0) {
    std::string bytes(stored.bytes - stored.checksums_at, '\0');
    files_->read(stored.path, stored.checksums_at, bytes);
    if (crc32_of(bytes) != stored.checksums_crc32) throw altered(stored.path);
    std::vector<std::uint32_t>& blocks = index.checksums.blocks;
    blocks.resize(bytes.size() / sizeof(std::uint32_t));
    std::memcpy(blocks.data(), bytes.data(), blocks.size() * sizeof(std::uint32_t));
  }
  index.pieces = read_pieces(stored.path, [&](std::uint64_t position, std::span<char> bytes) {
    read_checked(file, index.checksums, position, bytes);
  });
  return manifest_.indexes[file] = std::move(index);
}

std::uint64_t CheckpointReader::position_of(const std::string& name, const Placement& placement) {
  for (const auto& [piece, position] :
       std::ranges::equal_range(index_of(placement.file).pieces, name, {}, name_of)) {
    if (piece.region == placement.region && piece.type == *tensors_.at(name).type) return position;
  }
  throw DamagedCheckpoint(strf("{} lacks its piece of {}", placement.file, in_quotes(name)));
}

void CheckpointReader::read(const std::string& name, const Region& region, std::span<char> bytes) {
  const TensorType& type = type_of(name);
  if (!is_valid(type, region) || bytes.size() != count_bytes(type, region))
    throw std::invalid_argument(strf("{} has no such part", in_quotes(name)));
  const auto in_bytes = [&](std::int64_t elements) {
    return static_cast<std::size_t>(elements) * size_of(type.element);
  };
  std::vector<std::pair<std::int64_t, std::int64_t>> filled;
  for (const Placement* piece : find_pieces(tensors_.at(name), region)) {
    const std::vector<Overlap> overlaps = find_overlaps(type, piece->region, region);
    if (overlaps.empty()) continue;
    const std::uint64_t position = position_of(name, *piece);
    const FileChecksums& sums = index_of(piece->file).checksums;
    for (const auto& [from, to, count] : overlaps) {
      read_checked(piece->file, sums, position + in_bytes(from),
                   bytes.subspan(in_bytes(to), in_bytes(count)));
      filled.emplace_back(to, to + count);
    }
  }
  // A sum of their sizes would let an overlap make up for a gap.
  std::ranges::sort(filled);
  std::int64_t end = 0;
  for (const auto& [first, next] : filled) end = end == first ? next : -1;
  if (end != count_elements(region.shape))
    throw DamagedCheckpoint(strf("its pieces of {} do not make a whole", in_quotes(name)));
}

std::shared_ptr<char> CheckpointReader::map(const std::string& name) {
  const TensorType& type = type_of(name);
  const Placement& piece = tensors_.at(name).groups.front()->front();
  const std::uint64_t bytes = count_bytes(type, piece.region);
  const auto path = files_->path_of(manifest_.files.at(piece.file).path);
  if (!path || bytes == 0 || piece.region != Region::all_of(type)) return nullptr;
  const std::uint64_t position = position_of(name, piece);
  if (position % size_of(type.element) != 0) return nullptr;

  // Reading it first checks it, and turns a failing disk into an error rather than a SIGBUS.
  std::string scratch;
  for (std::uint64_t done = 0; done < bytes; done += scratch.size()) {
    scratch.resize(std::min(bytes - done, kBytesPerRead));
    read_checked(piece.file, index_of(piece.file).checksums, position + done, scratch);
  }
  const std::uint64_t lead = position % static_cast<std::uint64_t>(::getpagesize());
  void* const memory =
      ::mmap(nullptr, lead + bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE,
             open_file(*path, O_RDONLY).get(), static_cast<off_t>(position - lead));
  if (memory == MAP_FAILED) return nullptr;
  return {static_cast<char*>(memory) + lead, [=](char*) { ::munmap(memory, lead + bytes); }};
}

void CheckpointReader::read_checked(const std::string& file, const FileChecksums& sums,
                                    std::uint64_t position, std::span<char> bytes) {
  const std::string& path = manifest_.files.at(file).path;
  const std::uint64_t block_bytes = sums.block_bytes;
  if (block_bytes == 0) return files_->read(path, position, bytes);
  if (position > sums.bytes || bytes.size() > sums.bytes - position) throw altered(path);
  while (!bytes.empty()) {
    const std::uint64_t block = position / block_bytes;
    const std::uint64_t within = position % block_bytes;
    std::size_t count = std::min(bytes.size(), std::max(kBytesPerRead, block_bytes));
    count -= count % block_bytes;
    if (within == 0 && count > 0) {
      read_blocks(path, sums, block, bytes.first(count));
    } else {
      if (cached_place_ != std::pair(file, block)) {
        cached_place_ = {};
        cached_block_.resize(std::min(block_bytes, sums.bytes - (block * block_bytes)));
        read_blocks(path, sums, block, cached_block_);
        cached_place_ = {file, block};
      }
      count = cached_block_.copy(bytes.data(), bytes.size(), within);
    }
    position += count;
    bytes = bytes.subspan(count);
  }
}

void CheckpointReader::read_blocks(const std::string& path, const FileChecksums& sums,
                                   std::uint64_t first, std::span<char> bytes) {
  files_->read(path, first * sums.block_bytes, bytes);
  const std::string_view content(bytes.data(), bytes.size());
  for (std::size_t at = 0; at < content.size(); at += sums.block_bytes) {
    if (crc32_of(content.substr(at, sums.block_bytes)) != sums.blocks.at(first++))
      throw altered(path);
  }
}

std::string name_of_checkpoint(const fs::path& path) {
  return "the checkpoint " + in_quotes(shown_path(path));
}

void reading(const std::string& name, const std::function<void()>& read) {
  try {
    read();
  } catch (const DamagedCheckpoint&) {
    throw;
  } catch (const ConnectionError& error) {
    throw PeerError(strf("cannot read {} from another node: {}", name, error.what()));
  } catch (const std::runtime_error& error) {
    throw InputError(strf("{} cannot be read: {}", name, error.what()));
  }
}

}  // namespace dtrain::runtime
