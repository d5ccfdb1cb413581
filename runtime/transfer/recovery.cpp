#include "runtime/transfer/recovery.h"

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
      : id_(offer.recovery.snapshot.value().id),
        key_(offer.key),
        paths_(offer.files_here),
        here_(paths_) {
    for (const Source& source : offer.recovery.snapshot.value().sources) {
      for (const int rank : source.ranks) nodes_[rank] = source.node;
    }
    // A part that is here may also have ranks that are to be read from another node.
    std::erase_if(paths_, [&](const auto& file) { return node_of(file.first) != offer.own_node; });
  }

  void read(const std::string& file, std::uint64_t position, std::span<char> bytes) override {
    if (paths_.contains(file)) return here_.read(file, position, bytes);
    const CopyEndpoint& node = node_of(file);
    peers_.try_emplace({node.host, node.port}, node, key_)
        .first->second.read(id_, file, position, bytes);
  }

  // The memory is used again later, so it must not be mapped.
  std::optional<fs::path> path_of(const std::string& /*file*/) const override { return {}; }

 private:
  const CopyEndpoint& node_of(const std::string& file) const {
    return nodes_.at(FileName::parse(file).value().rank);
  }

  SnapshotId id_;
  std::string key_;
  std::map<std::string, fs::path> paths_;
  LocalFiles here_;
  std::map<int, CopyEndpoint> nodes_;
  std::map<std::pair<std::string, std::uint16_t>, Peer> peers_;
};

void add_pieces(Manifest& manifest, const RecoveryOffer& offer, const Source& source,
                Selection selection) {
  Manifest index = Peer(source.node, offer.key)
                       .index(offer.recovery.snapshot.value().id, source.ranks, selection);
  if (source.ranks.at(0) == 0) manifest.info = index.info;
  manifest.merge(std::move(index));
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
void bring_metrics_home(const RecoveryOffer& offer, const CopyEndpoint& from,
                        const HeldState& state) {
  std::string text = Peer(from, offer.key).fetch_metrics(state);
  text.erase(text.rfind('\n') + 1);
  if (read_if_present(offer.metrics).value_or("").starts_with(text)) return;
  fs::create_directories(offer.metrics.parent_path());
  overwrite_file(offer.metrics, text);
}

void save_recovered(const Recovery::Snapshot& snapshot, const std::string& key,
                    const CheckpointFolder& folder, const std::stop_token& stop) {
  const Source& shared = source_of_shared(snapshot, source_of_metrics(snapshot));
  Draft draft(folder, snapshot.step);
  Manifest manifest;
  for (const Source& source : snapshot.sources) {
    Peer peer(source.node, key, stop);
    const Selection selection = &source == &shared ? Selection::kOwnAndShared : Selection::kOwn;
    Manifest index = peer.fetch_files(snapshot.id, source.ranks, selection, draft);
    if (source.ranks.at(0) == 0) manifest.info = index.info;
    manifest.merge(std::move(index));
  }
  draft.commit(manifest);
}

}  // namespace dtrain::runtime
