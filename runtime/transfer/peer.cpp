#include "runtime/transfer/peer.h"

#include "runtime/checkpoint/fence.h"
#include "runtime/transfer/requests.h"

namespace dtrain::runtime {
namespace {

// A line of metrics may be amended, so each copy sends this much of the end again.
constexpr std::uint64_t kAmendableBytes = 16 << 10;

}  // namespace

void receive_file(Connection& node, const fs::path& path, std::uint64_t bytes) {
  write_new_file(path, [&](const ByteSink& write) { node.read(bytes, write); });
}

Peer::Peer(const CopyEndpoint& endpoint, const std::string& key, const std::stop_token& stop)
    : connection_(connect_to(endpoint.host, endpoint.port)),
      stop_(stop),
      cut_off_(stop, [this] { connection_.shut_down(); }) {
  connection_.shake_hands(Handshake::Side::kClient, key);
}

double Peer::leave_copy(const SnapshotPart& part, bool with_shared, const Shelf& shelf) {
  LeaveCopy copy{part.id, part.attempt, part.info, with_shared};
  std::map<std::string, RankFile> files;
  for (const auto& [rank, memory] : part.files) {
    for (RankFile& file :
         open_files(memory, with_shared ? Selection::kOwnAndShared : Selection::kOwn)) {
      const std::string id = file.id();
      copy.bytes[id] = file.bytes_to_send();
      files.emplace(id, std::move(file));
    }
  }
  connection_.send(TransferRequest(copy));
  const auto [metrics_there, wanted] = connection_.receive<CopyWanted>();
  for (const std::string& id : wanted)
    files.at(id).send_to(connection_, *part.files.at(rank_of(id)).at(id));
  std::optional<MetricsEnd> metrics;
  if (part.files.contains(0)) {
    const std::uint64_t position = metrics_there - std::min(metrics_there, kAmendableBytes);
    metrics = {position, shelf.read_metrics(part, position)};
  }
  connection_.send(metrics);
  connection_.receive<bool>();
  if (stop_.stop_requested()) throw Abandoned();
  connection_.send(true);
  return connection_.receive<double>();
}

Manifest Peer::index(const SnapshotId& id, const std::vector<int>& ranks, Selection selection) {
  connection_.send(TransferRequest(IndexPieces{id, ranks, selection}));
  return connection_.receive<Manifest>();
}

void Peer::read(const SnapshotId& id, const std::string& file, std::uint64_t position,
                std::span<char> bytes) {
  connection_.send(TransferRequest(ReadBytes{id, file, position, bytes.size()}));
  connection_.receive<std::uint64_t>();
  connection_.read(bytes);
}

Manifest Peer::fetch_files(const SnapshotId& id, const std::vector<int>& ranks, Selection selection,
                           Draft& draft) {
  connection_.send(TransferRequest(ExportPieces{{id, ranks, selection}}));
  for (std::string file; !(file = connection_.receive<std::string>()).empty();) {
    const std::optional<StoredFile> reused = draft.reuse(file);
    connection_.send(reused);
    if (reused) continue;
    receive_file(connection_, draft.path() / draft.place().name_for(file),
                 connection_.receive<std::uint64_t>());
  }
  auto index = connection_.receive<Manifest>();
  for (auto& [file, stored] : index.files) {
    if (stored.path.empty()) stored.path = draft.place().name_for(file);
  }
  return index;
}

std::uint32_t Peer::identify(const HeldCheckpoint& checkpoint) {
  connection_.send(TransferRequest(ReadManifest{checkpoint}));
  return crc32_of(connection_.receive<std::string>());
}

void Peer::fetch_checkpoint(const HeldCheckpoint& checkpoint, const CheckpointFolder& folder,
                            const std::shared_ptr<FrozenChecks>& checks) {
  connection_.send(TransferRequest(ReadCheckpoint{checkpoint}));
  Manifest manifest = parse_manifest(connection_.receive<std::string>());
  Draft draft(folder, manifest.info.step, checks);
  std::vector<std::string> wanted;
  for (auto& [id, file] : manifest.files) {
    const std::optional<StoredFile> reused = draft.reuse(id);
    file.path = reused ? reused->path : draft.place().name_for(wanted.emplace_back(id));
  }
  connection_.send(wanted);
  for (const std::string& id : wanted)
    receive_file(connection_, draft.path() / manifest.files[id].path, manifest.files[id].bytes);
  draft.commit(manifest);
}

std::string Peer::fetch_metrics(const HeldState& state) {
  connection_.send(TransferRequest(ReadMetrics{state}));
  return connection_.receive<std::string>();
}

void Peer::read_file(const std::string& checkpoint, const std::string& file, std::uint64_t position,
                     std::span<char> bytes) {
  for (std::size_t count = 0; !bytes.empty(); position += count, bytes = bytes.subspan(count)) {
    count = std::min(bytes.size(), kMostBytesOfARead);
    connection_.send(TransferRequest(ReadFile{checkpoint, file, position, count}));
    const auto problem = connection_.receive<std::optional<Unreadable>>();
    if (problem && problem->is_damage) throw DamagedCheckpoint(problem->why);
    if (problem) throw std::runtime_error(problem->why);
    connection_.read(bytes.first(count));
  }
}

Connection& Peer::begin_delivery(std::int64_t ticket, int ranks) {
  connection_.send(TransferRequest(Deliver{ticket, ranks}));
  return connection_;
}

}  // namespace dtrain::runtime
