#include "runtime/checkpoint/reader.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>

#include "dtrain/error.h"
#include "dtrain/text.h"
#include "runtime/connection.h"

namespace dtrain::runtime {
namespace {

// This much is still in the cache when its checksum is computed.
constexpr std::uint64_t kBytesPerRead = 1 << 20;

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

void CheckpointReader::read(const std::string& name, const Region& region, std::span<char> bytes) {
  const StoredTensor& tensor = manifest_.tensors.at(name);
  if (!is_valid(tensor.type, region) || bytes.size() != count_bytes(tensor.type, region))
    throw std::invalid_argument(strf("{} has no such part", in_quotes(name)));
  const auto in_bytes = [&](std::int64_t elements) {
    return static_cast<std::size_t>(elements) * size_of(tensor.type.element);
  };
  std::int64_t found = 0;
  for (const StoredPiece& piece : tensor.pieces) {
    for (const auto& [from, to, count] : find_overlaps(tensor.type, piece.region, region)) {
      read_checked(piece.file, piece.position + in_bytes(from),
                   bytes.subspan(in_bytes(to), in_bytes(count)));
      found += count;
    }
  }
  if (found != count_elements(region.shape))
    throw DamagedCheckpoint(strf("its pieces of {} do not make a whole", in_quotes(name)));
}

std::shared_ptr<char> CheckpointReader::map(const std::string& name) {
  const auto& [type, pieces] = manifest_.tensors.at(name);
  const StoredPiece& piece = pieces.front();
  const std::uint64_t bytes = count_bytes(type, piece.region);
  const auto path = files_->path_of(piece.file);
  if (!path || bytes == 0 || piece.region != Region::all_of(type) ||
      piece.position % size_of(type.element) != 0)
    return nullptr;

  // Reading it first checks it, and turns a failing disk into an error rather than a SIGBUS.
  std::string scratch;
  for (std::uint64_t done = 0; done < bytes; done += scratch.size()) {
    scratch.resize(std::min(bytes - done, kBytesPerRead));
    read_checked(piece.file, piece.position + done, scratch);
  }
  const std::uint64_t lead = piece.position % static_cast<std::uint64_t>(::getpagesize());
  void* const memory =
      ::mmap(nullptr, lead + bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE,
             open_file(*path, O_RDONLY).get(), static_cast<off_t>(piece.position - lead));
  if (memory == MAP_FAILED) return nullptr;
  return {static_cast<char*>(memory) + lead, [=](char*) { ::munmap(memory, lead + bytes); }};
}

void CheckpointReader::read_checked(const std::string& file, std::uint64_t position,
                                    std::span<char> bytes) {
  const FileChecksums& sums = manifest_.files.at(file);
  const std::uint64_t block_bytes = sums.block_bytes;
  if (block_bytes == 0) return files_->read(file, position, bytes);
  while (!bytes.empty()) {
    const std::uint64_t block = position / block_bytes;
    const std::uint64_t within = position % block_bytes;
    std::size_t count = std::min(bytes.size(), std::max(kBytesPerRead, block_bytes));
    count -= count % block_bytes;
    if (within == 0 && count > 0) {
      read_blocks(file, block, bytes.first(count));
    } else {
      if (cached_place_ != std::pair(file, block)) {
        cached_place_ = {};
        cached_block_.resize(std::min(block_bytes, sums.bytes - (block * block_bytes)));
        read_blocks(file, block, cached_block_);
        cached_place_ = {file, block};
      }
      count = cached_block_.copy(bytes.data(), bytes.size(), within);
    }
    position += count;
    bytes = bytes.subspan(count);
  }
}

void CheckpointReader::read_blocks(const std::string& file, std::uint64_t first,
                                   std::span<char> bytes) {
  const FileChecksums& sums = manifest_.files.at(file);
  files_->read(file, first * sums.block_bytes, bytes);
  const std::string_view content(bytes.data(), bytes.size());
  for (std::size_t at = 0; at < content.size(); at += sums.block_bytes) {
    if (crc32_of(content.substr(at, sums.block_bytes)) != sums.blocks.at(first++))
      throw DamagedCheckpoint(printable(file) + " has been altered");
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
