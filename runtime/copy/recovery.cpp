#include "runtime/copy/recovery.h"

#include <fcntl.h>

#include <algorithm>

#include "dtrain/text.h"

namespace dtrain::runtime {
namespace {

using Source = Recovery::Source;

const Source& source_of_shared(const Recovery::Snapshot& snapshot, const CopyEndpoint& preferred) {
  return *std::ranges::max_element(snapshot.sources, {}, [&](const Source& source) {
    return std::pair(source.has_shared, source.node == preferred);
  });
}

class RecoveredFiles final : public CheckpointFiles {
 public:
  explicit RecoveredFiles(const RecoveryOffer& offer)
      : id_(offer.recovery.snapshot.value().id), key_(offer.key) {
    for (const Source& source : offer.recovery.snapshot.value().sources) {
      for (const int rank : source.ranks) {
        const bool is_here = source.node == offer.own_node && offer.files_here.contains(rank);
        if (is_here) paths_[rank_file_name(rank)] = offer.files_here.at(rank);
        places_[rank_file_name(rank)] = {source.node, rank};
      }
    }
    here_.emplace(paths_);
  }

  void read(const std::string& file, std::uint64_t position, std::span<char> bytes) override {
    if (paths_.contains(file)) return here_->read(file, position, bytes);
    const auto& [node, rank] = places_.at(file);
    peers_.try_emplace({node.host, node.port}, node, key_)
        .first->second.read(id_, rank, position, bytes);
  }

  // The memory is used again later, so it must not be mapped.
  std::optional<fs::path> path_of(const std::string& /*file*/) const override { return {}; }

 private:
  SnapshotId id_;
  std::string key_;
  std::map<std::string, fs::path> paths_;
  std::optional<LocalFiles> here_;
  std::map<std::string, std::pair<CopyEndpoint, int>> places_;
  std::map<std::pair<std::string, std::uint16_t>, Peer> peers_;
};

void add_pieces(Manifest& manifest, const RecoveryOffer& offer, const Source& source,
                Selection selection) {
  Peer peer(source.node, offer.key);
  for (const int rank : source.ranks) {
    const Manifest index = peer.index(offer.recovery.snapshot.value().id, rank, selection);
    if (rank == 0) manifest.info = index.info;
    manifest.merge(index);
  }
}

}  // namespace

Manifest index_own_pieces(const RecoveryOffer& offer) {
  Manifest manifest;
  for (const Source& source : offer.recovery.snapshot.value().sources)
    add_pieces(manifest, offer, source, Selection::kOwn);
  return manifest;
}

CheckpointReader open_recovered(const RecoveryOffer& offer, Manifest own_pieces) {
  add_pieces(own_pieces, offer, source_of_shared(offer.recovery.snapshot.value(), offer.own_node),
             Selection::kShared);
  return {std::move(own_pieces), std::make_unique<RecoveredFiles>(offer)};
}

const CopyEndpoint& source_of_metrics(const Recovery::Snapshot& snapshot) {
  const auto lowest = [](const Source& source) { return source.ranks.at(0); };
  return std::ranges::min_element(snapshot.sources, {}, lowest)->node;
}

// The file is changed in place, since a logger may have it open already.
void bring_metrics_home(const RecoveryOffer& offer, const CopyEndpoint& from) {
  std::string text = Peer(from, offer.key).fetch_metrics(offer.recovery.folder);
  text.erase(text.rfind('\n') + 1);
  if (read_if_present(offer.metrics).value_or("").starts_with(text)) return;
  fs::create_directories(offer.metrics.parent_path());
  const UniqueFd file = open_file(offer.metrics, O_WRONLY | O_CREAT | O_TRUNC);
  if (const auto error = write_all(file.get(), text))
    throw std::system_error(error, "cannot write " + printable(offer.metrics.native()));
}

void save_recovered(const Recovery::Snapshot& snapshot, const std::string& key,
                    const CheckpointFolder& folder, const std::stop_token& stop) {
  const Source& shared = source_of_shared(snapshot, source_of_metrics(snapshot));
  folder.write(snapshot.step, [&](const fs::path& staging) {
    Manifest manifest;
    for (const Source& source : snapshot.sources) {
      Peer peer(source.node, key, stop);
      const Selection selection = &source == &shared ? Selection::kOwnAndShared : Selection::kOwn;
      for (const int rank : source.ranks) {
        const Manifest index = peer.fetch_file(snapshot.id, rank, selection, staging);
        if (rank == 0) manifest.info = index.info;
        manifest.merge(index);
      }
    }
    return manifest;
  });
}

}  // namespace dtrain::runtime
