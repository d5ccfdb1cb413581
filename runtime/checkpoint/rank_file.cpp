#include "runtime/checkpoint/rank_file.h"

#include <fcntl.h>

#include <algorithm>
#include <cstring>
#include <numeric>

#include <nlohmann/json.hpp>

#include "dtrain/error.h"
#include "dtrain/formats/safetensors_header.h"
#include "dtrain/text.h"

namespace dtrain::runtime {
namespace {

using SortedJson = nlohmann::json;

constexpr const char* kPlacesKey = "pieces";
constexpr const char* kChecksumsKey = "dtrain/checksums";

bool is_a_plain_tensor(const Piece& piece) {
  return piece.type.order.empty() && piece.region == Region::all_of(piece.type);
}

Piece read_piece(const std::string& key, const formats::Array& array, const SortedJson& places) {
  Piece piece{key, {array.element, array.shape}};
  piece.region = Region::all_of(piece.type);
  const auto place = places.find(key);
  if (place == places.end()) return piece;
  piece.name = place->value("name", key);
  piece.is_spare = place->value("spare", false);
  piece.is_shared = place->value("shared", false);
  if (!place->contains("offset")) return piece;
  place->at("shape").get_to(piece.type.shape);
  place->at("order").get_to(piece.type.order);
  piece.region = {place->at("offset").get<Shape>(), array.shape};
  if (!is_valid(piece.type, piece.region))
    throw DamagedCheckpoint(strf("a piece of {} lies outside it", in_quotes(piece.name)));
  return piece;
}

bool is_selected(const Piece& piece, Selection selection) {
  switch (selection) {
    case Selection::kAll:
      return true;
    case Selection::kStored:
      return !piece.is_spare;
    case Selection::kOwn:
      return !piece.is_spare && !piece.is_shared;
    case Selection::kShared:
      return piece.is_shared;
    case Selection::kOwnAndShared:
      return !piece.is_spare || piece.is_shared;
  }
  return false;
}

/// The indices of `positions`, the earliest first.
std::vector<std::size_t> in_file_order(const std::vector<std::uint64_t>& positions) {
  std::vector<std::size_t> indices(positions.size());
  std::iota(indices.begin(), indices.end(), 0);
  std::ranges::sort(indices, {}, [&](std::size_t i) { return positions[i]; });
  return indices;
}

std::uint64_t bytes_of(const Piece& piece) { return count_bytes(piece.type, piece.region); }

ByteSource source_of(const std::string& id, const fs::path& path) {
  return [id, file = std::make_shared<UniqueFd>(open_file(path, O_RDONLY))](std::uint64_t position,
                                                                            std::span<char> bytes) {
    if (read_at(file->get(), position, bytes, id) < bytes.size())
      throw std::runtime_error(strf("the snapshot {} is cut short", id));
  };
}

}  // namespace

RankFileLayout lay_out(const std::vector<Piece>& pieces, std::uint64_t checksum_bytes) {
  formats::SafetensorsHeader header;
  SortedJson places = SortedJson::object();
  std::vector<const formats::Array*> arrays;
  for (const Piece& piece : pieces) {
    const auto& [name, type, region, is_spare, is_shared] = piece;
    std::string key = name;
    while (header.arrays.contains(key) || key == kChecksumsKey)
      key += strf("#{}", header.arrays.size());
    arrays.push_back(
        &(header.arrays[key] = {type.element, is_a_plain_tensor(piece) ? type.shape : region.shape,
                                0, bytes_of(piece)}));
    if (!is_a_plain_tensor(piece))
      places[key] = {{"shape", type.shape}, {"order", type.order}, {"offset", region.offset}};
    if (key != name) places[key]["name"] = name;
    if (is_spare) places[key]["spare"] = true;
    if (is_shared) places[key]["shared"] = true;
  }
  header.metadata[kPlacesKey] = places.dump(-1, ' ', false, SortedJson::error_handler_t::replace);
  if (checksum_bytes > 0) {
    header.arrays[kChecksumsKey] = {
        formats::Element::kU8, {static_cast<std::int64_t>(checksum_bytes)}, 0, checksum_bytes};
  }

  RankFileLayout layout{formats::lay_out_safetensors(header, kChecksumsKey)};
  layout.bytes = layout.header.size() + checksum_bytes;
  for (const formats::Array* array : arrays) {
    layout.positions.push_back(array->offset);
    layout.bytes += array->bytes;
  }
  return layout;
}

std::vector<PlacedPiece> read_pieces(const std::string& name, const ByteSource& source) {
  const DamagedCheckpoint damage(printable(name) + " does not say where its pieces belong");
  std::uint64_t length = 0;
  std::string head(sizeof length, '\0');
  source(0, head);
  std::memcpy(&length, head.data(), sizeof length);
  if (length > formats::kLongestSafetensorsHeader) throw DamagedCheckpoint(damage);
  head.resize(sizeof length + length);
  source(sizeof length, std::span(head).last(length));
  try {
    // A piece that lies beyond the file's end shows when it is read.
    formats::SafetensorsHeader header =
        formats::parse_safetensors(head, name, std::numeric_limits<std::int64_t>::max());
    const SortedJson places = SortedJson::parse(header.metadata[kPlacesKey]);
    header.arrays.erase(kChecksumsKey);
    std::vector<PlacedPiece> pieces;
    pieces.reserve(header.arrays.size());
    for (const auto& [key, array] : header.arrays)
      pieces.push_back({read_piece(key, array, places), array.offset});
    std::ranges::stable_sort(pieces, {},
                             [](const PlacedPiece& one) -> auto& { return one.piece.name; });
    return pieces;
  } catch (const SortedJson::exception&) {
    throw DamagedCheckpoint(damage);
  } catch (const InputError&) {
    throw DamagedCheckpoint(damage);
  }
}

RankFile::RankFile(std::string id, ByteSource source, Selection selection)
    : id_(std::move(id)), source_(std::move(source)), placed_(read_pieces(id_, source_)) {
  std::erase_if(placed_,
                [&](const PlacedPiece& one) { return !is_selected(one.piece, selection); });
  for (PlacedPiece& one : placed_) one.piece.is_spare = false;
}

RankFile::RankFile(const std::string& id, const fs::path& path, Selection selection)
    : RankFile(id, source_of(id, path), selection) {}

std::vector<Piece> RankFile::pieces() const {
  std::vector<Piece> pieces;
  std::ranges::transform(placed_, std::back_inserter(pieces), &PlacedPiece::piece);
  return pieces;
}

Manifest RankFile::index() const {
  Manifest index;
  index.add(id_, {id_}, placed_);
  return index;
}

bool RankFile::is_needed() const {
  return !placed_.empty() || FileName::parse(id_).value().frozen.empty();
}

void RankFile::send_to(Connection& peer, const MemoryFile& memory) const {
  const RankFileLayout layout = lay_out(pieces());
  peer.write(layout.header);
  // Pieces that are neighbours in both files go together.
  std::uint64_t first = 0;
  std::uint64_t end = 0;
  for (const std::size_t i : in_file_order(layout.positions)) {
    const auto& [piece, position] = placed_[i];
    if (position != end) {
      peer.write_from(memory.fd(), first, end - first);
      first = position;
    }
    end = position + bytes_of(piece);
  }
  peer.write_from(memory.fd(), first, end - first);
}

std::vector<RankFile> open_files(const MemoryFiles& files, Selection selection) {
  std::vector<RankFile> opened;
  opened.reserve(files.size());
  for (const auto& [id, memory] : files) opened.emplace_back(id, memory->path(), selection);
  std::erase_if(opened, std::not_fn(&RankFile::is_needed));
  return opened;
}

FileToStore::FileToStore(RankFile file) : file_(std::move(file)) {
  // This is more than the checksums' own entry adds to the header.
  constexpr std::uint64_t kRoomInHeader = 256;
  const std::vector<Piece> pieces = file_.pieces();
  const RankFileLayout plain = lay_out(pieces);
  const std::uint64_t block_bytes = Checksummer(plain.bytes).result().block_bytes;
  checksum_bytes_ = sizeof(std::uint32_t) * (((plain.bytes + kRoomInHeader) / block_bytes) + 1);
  unchecked_bytes_ = plain.bytes;
  layout_ = lay_out(pieces, checksum_bytes_);
  name_ = FileName::parse(file_.id_).value();
  if (!name_.frozen.empty()) name_.frozen = frozen_digest(name_.frozen + layout_.header);
}

StoredFile FileToStore::copy_to(const ByteSink& write) const {
  // This much stays in the cache from being read until it is checked and written.
  constexpr std::uint64_t kBufferBytes = 256 << 10;
  Checksummer checksummer(unchecked_bytes_);
  std::string buffer = layout_.header;
  const auto flush = [&] {
    checksummer.add(buffer);
    write(buffer);
    buffer.clear();
  };

  for (const std::size_t i : in_file_order(layout_.positions)) {
    std::uint64_t position = file_.placed_[i].position;
    for (std::uint64_t left = bytes_of(file_.placed_[i].piece); left > 0;) {
      if (buffer.size() >= kBufferBytes) flush();
      const std::size_t count = std::min<std::uint64_t>(left, kBufferBytes - buffer.size());
      buffer.resize(buffer.size() + count);
      file_.source_(position, std::span(buffer).last(count));
      position += count;
      left -= count;
    }
  }
  flush();
  const FileChecksums& sums = checksummer.result();
  std::string blocks(checksum_bytes_, '\0');
  std::memcpy(blocks.data(), sums.blocks.data(), sums.blocks.size() * sizeof(std::uint32_t));
  write(blocks);
  return {"",         layout_.bytes,   crc32_of(blocks, sums.whole), sums.block_bytes,
          sums.bytes, crc32_of(blocks)};
}

Manifest FileToStore::index(const StoredFile& stored) const {
  Manifest index;
  index.add(name_.id(), stored, file_.placed_);
  return index;
}

}  // namespace dtrain::runtime
