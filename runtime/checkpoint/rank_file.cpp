#include "runtime/checkpoint/rank_file.h"

#include <fcntl.h>

#include <algorithm>
#include <numeric>

#include <nlohmann/json.hpp>

#include "dtrain/formats/safetensors_header.h"
#include "dtrain/text.h"

namespace dtrain::runtime {
namespace {

using SortedJson = nlohmann::json;

constexpr const char* kPlacesKey = "pieces";

bool is_a_plain_tensor(const Piece& piece) {
  return piece.type.order.empty() && piece.region == Region::all_of(piece.type);
}

Piece read_piece(const std::string& name, const formats::Array& array, const SortedJson& places) {
  Piece piece{name, {array.element, array.shape}};
  piece.region = Region::all_of(piece.type);
  if (!places.contains(name)) return piece;
  const SortedJson& place = places[name];
  piece.is_spare = place.value("spare", false);
  piece.is_shared = place.value("shared", false);
  if (!place.contains("offset")) return piece;
  place.at("shape").get_to(piece.type.shape);
  place.at("order").get_to(piece.type.order);
  piece.region = {place["offset"].get<Shape>(), array.shape};
  if (!is_valid(piece.type, piece.region))
    throw std::runtime_error(strf("a piece of {} lies outside it", in_quotes(name)));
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

Manifest index_of(const std::string& file, const FileChecksums& checksums,
                  const std::vector<Piece>& pieces, const std::vector<std::uint64_t>& positions) {
  Manifest index{.files = {{file, checksums}}};
  for (std::size_t i = 0; i < pieces.size(); ++i)
    index.tensors[pieces[i].name] = {pieces[i].type, {{file, positions[i], pieces[i].region}}};
  return index;
}

/// The indices of `positions`, the earliest first.
std::vector<std::size_t> in_file_order(const std::vector<std::uint64_t>& positions) {
  std::vector<std::size_t> indices(positions.size());
  std::iota(indices.begin(), indices.end(), 0);
  std::ranges::sort(indices, {}, [&](std::size_t i) { return positions[i]; });
  return indices;
}

}  // namespace

RankFileLayout lay_out(const std::vector<Piece>& pieces) {
  formats::SafetensorsHeader header;
  SortedJson places = SortedJson::object();
  for (const Piece& piece : pieces) {
    const auto& [name, type, region, is_spare, is_shared] = piece;
    header.arrays[name] = {type.element, is_a_plain_tensor(piece) ? type.shape : region.shape, 0,
                           count_bytes(type, region)};
    if (!is_a_plain_tensor(piece))
      places[name] = {{"shape", type.shape}, {"order", type.order}, {"offset", region.offset}};
    if (is_spare) places[name]["spare"] = true;
    if (is_shared) places[name]["shared"] = true;
  }
  header.metadata[kPlacesKey] = places.dump(-1, ' ', false, SortedJson::error_handler_t::replace);

  RankFileLayout layout{formats::lay_out_safetensors(header)};
  layout.bytes = layout.header.size();
  for (const Piece& piece : pieces) {
    const formats::Array& array = header.arrays.at(piece.name);
    layout.positions.push_back(array.offset);
    layout.bytes += array.bytes;
  }
  return layout;
}

std::string rank_file_name(int rank) { return strf("rank-{:05}.safetensors", rank); }

RankFile::RankFile(int rank, const fs::path& path, Selection selection)
    : name_(rank_file_name(rank)), file_(open_file(path, O_RDONLY)) {
  const MappedFile content(path);
  bytes_ = content.bytes().size();
  formats::SafetensorsHeader header = formats::parse_safetensors(content.bytes(), name_);
  try {
    const SortedJson places = SortedJson::parse(header.metadata[kPlacesKey]);
    for (const auto& [name, array] : header.arrays) {
      Piece piece = read_piece(name, array, places);
      if (!is_selected(piece, selection)) continue;
      piece.is_spare = false;
      pieces_.push_back(std::move(piece));
      positions_.push_back(array.offset);
    }
  } catch (const SortedJson::exception&) {
    throw std::runtime_error(name_ + " does not say where its pieces belong");
  }
  stored_layout_ = lay_out(pieces_);
}

Manifest RankFile::index() const { return index_of(name_, {bytes_}, pieces_, positions_); }

Manifest RankFile::copy_to(const ByteSink& write) const {
  // This much stays in the cache from being read until it is checksummed and written.
  constexpr std::size_t kBufferBytes = 512 << 10;
  Checksummer checksums(stored_layout_.bytes);
  std::string buffer = stored_layout_.header;
  const auto flush = [&] {
    checksums.add(buffer);
    write(buffer);
    buffer.clear();
  };

  for (const std::size_t i : in_file_order(stored_layout_.positions)) {
    std::uint64_t position = positions_[i];
    for (std::uint64_t left = count_bytes(pieces_[i].type, pieces_[i].region); left > 0;) {
      if (buffer.size() >= kBufferBytes) flush();
      const std::size_t count = std::min<std::uint64_t>(left, kBufferBytes - buffer.size());
      buffer.resize(buffer.size() + count);
      if (read_at(file_.get(), position, std::span(buffer).last(count), name_) < count)
        throw std::runtime_error(strf("the snapshot {} is cut short", name_));
      position += count;
      left -= count;
    }
  }
  flush();
  return index_of(name_, checksums.result(), pieces_, stored_layout_.positions);
}

void RankFile::send_to(Connection& peer) const {
  peer.write(stored_layout_.header);
  // Pieces that are neighbours in both files go together.
  std::uint64_t first = 0;
  std::uint64_t end = 0;
  for (const std::size_t i : in_file_order(stored_layout_.positions)) {
    if (positions_[i] != end) {
      peer.write_from(file_.get(), first, end - first);
      first = positions_[i];
    }
    end = positions_[i] + count_bytes(pieces_[i].type, pieces_[i].region);
  }
  peer.write_from(file_.get(), first, end - first);
}

}  // namespace dtrain::runtime
