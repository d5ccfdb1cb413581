#include "runtime/copy/peer.h"

#include <fcntl.h>
#include <unistd.h>

#include <ctime>

#include <nlohmann/json.hpp>

#include "dtrain/random_id.h"
#include "dtrain/run_directory.h"
#include "dtrain/text.h"
#include "runtime/checkpoint/save.h"
#include "runtime/digest.h"
#include "runtime/snapshot/room.h"
#include "runtime/values.h"

namespace dtrain::runtime {
namespace {

// A line of metrics may be amended, so each copy sends this much of the end again.
constexpr std::uint64_t kAmendableBytes = 16 << 10;

struct LeaveCopy {
  SnapshotId id;
  int attempt = 0;
  CheckpointInfo info;
  bool has_shared = false;
  std::map<std::string, std::uint64_t> bytes;  // by file
};
struct IndexPieces {
  SnapshotId id;
  std::vector<int> ranks;
  Selection selection = Selection::kOwn;
};
struct ExportPieces {
  IndexPieces pieces;
};
struct ReadBytes {
  SnapshotId id;
  std::string file;
  std::uint64_t position = 0;
  std::uint64_t count = 0;
};
struct ReadManifest {
  HeldCheckpoint checkpoint;
};
struct ReadCheckpoint {
  HeldCheckpoint checkpoint;
};
struct ReadMetrics {
  HeldState state;
};
using Request = std::variant<LeaveCopy, IndexPieces, ExportPieces, ReadBytes, ReadManifest,
                             ReadCheckpoint, ReadMetrics>;

struct CopyWanted {
  std::uint64_t metrics_there = 0;
  std::vector<std::string> files;
};

struct MetricsEnd {
  std::uint64_t position = 0;
  std::string bytes;
};

void exchange_proofs(Connection& connection, const std::string& key, bool is_server) {
  const std::string ours = random_id() + random_id();
  connection.send({{"nonce", ours}});
  const std::string theirs = connection.receive_from_stranger().value("nonce", "");
  const auto proof = [&](bool of_server) {
    return digest_of(hmac(key, {wire::encode(std::vector<std::string>{
                                   of_server ? "server" : "client", is_server ? ours : theirs,
                                   is_server ? theirs : ours})}));
  };
  // The server speaks last, so a stranger gets nothing to test guesses against.
  if (!is_server) connection.send({{"proof", proof(/*of_server=*/false)}});
  if (!equal_in_constant_time(connection.receive_from_stranger().value("proof", ""),
                              proof(!is_server)))
    throw ConnectionError("it does not have the job's secret");
  if (is_server) connection.send({{"proof", proof(/*of_server=*/true)}});
}

int rank_of(const std::string& file) {
  const std::optional<FileName> name = FileName::parse(file);
  if (!name) throw wire::MalformedMessage();
  return name->rank;
}

class Service {
 public:
  Service(Shelf& shelf, Connection& client) : shelf_(shelf), client_(client) {}

  void operator()(const LeaveCopy& copy) {
    if (copy.bytes.empty()) throw wire::MalformedMessage();
    const auto began = std::chrono::steady_clock::now();
    SnapshotPart part{copy.id, copy.attempt, copy.info, {}, copy.has_shared, false, began};
    const auto earlier = shelf_.find_metrics(part);
    CopyWanted wanted{earlier->size()};
    MemoryFiles files;
    for (const auto& [id, bytes] : copy.bytes) {
      auto& memory = files[id] = shelf_.find_frozen(part, id);
      if (!memory) make_room(*(memory = shelf_.take_memory(wanted.files.emplace_back(id))), bytes);
      part.files[rank_of(id)][id] = memory;
    }
    send_value(client_, wanted);
    for (const std::string& id : wanted.files) fill(*files[id], copy.bytes.at(id));
    const auto metrics = receive_value<std::optional<MetricsEnd>>(client_);
    send_value(client_, true);
    // The sender's memory was not copied for sending, so only it knows that nothing changed.
    receive_value<bool>(client_);
    if (metrics)
      part.metrics =
          std::make_shared<std::string>(earlier->substr(0, metrics->position) + metrics->bytes);
    shelf_.put(std::move(part));
    send_value(client_, cpu_seconds());
  }

  void operator()(const IndexPieces& pieces) {
    const SnapshotPart part = find(pieces.id, pieces.ranks.at(0));
    Manifest index{.info = part.info};
    for (const RankFile& file : open(part, pieces)) index.merge(file.index());
    send_value(client_, index);
  }

  // The other node answers each file's id with its own entry for it, if it has that file already.
  void operator()(const ExportPieces& request) {
    const IndexPieces& pieces = request.pieces;
    const SnapshotPart part = find(pieces.id, pieces.ranks.at(0));
    Manifest index;
    for (RankFile& opened : open(part, pieces)) {
      const FileToStore file(std::move(opened));
      send_value(client_, file.id());
      auto stored = receive_value<std::optional<StoredFile>>(client_);
      if (!stored) {
        send_value(client_, file.bytes());
        stored = file.copy_to([&](std::string_view bytes) { client_.write(bytes); });
      }
      index.merge(file.index(*stored));
    }
    send_value(client_, std::string());
    // This throws if the memory may have been reused meanwhile.
    index.info = find(pieces.id, pieces.ranks[0]).info;
    send_value(client_, index);
  }

  void operator()(const ReadBytes& read) {
    const int rank = rank_of(read.file);
    const auto memory = find(read.id, rank).files.at(rank).at(read.file);
    send_value(client_, read.count);
    client_.write_from(memory->fd(), read.position, read.count);
  }

  void operator()(const ReadManifest& read) {
    send_value(client_, read_file(find(read.checkpoint) / kManifestName));
  }

  void operator()(const ReadCheckpoint& read) {
    const fs::path path = find(read.checkpoint);
    const std::string text = read_file(path / kManifestName);
    const Manifest manifest = parse_manifest(text);
    if (manifest.format_version != kCheckpointFormatVersion)
      throw std::runtime_error("a checkpoint of an earlier format is not copied");
    // Files that are open can be sent even if the checkpoint is pruned meanwhile.
    std::map<std::string, UniqueFd> files;
    for (const auto& [id, file] : manifest.files) files[id] = open_file(path / file.path, O_RDONLY);
    send_value(client_, text);
    for (const std::string& id : receive_value<std::vector<std::string>>(client_))
      client_.write_from(files.at(id).get(), 0, manifest.files.at(id).bytes);
  }

  void operator()(const ReadMetrics& read) {
    const auto* const id = std::get_if<SnapshotId>(&read.state);
    send_value(client_, id != nullptr
                            ? shelf_.read_metrics(find(*id, 0), 0)
                            : shelf_.read_metrics(find(std::get<HeldCheckpoint>(read.state))));
  }

 private:
  static void make_room(const MemoryFile& memory, std::uint64_t bytes) try {
    Room().grow(memory.fd(), bytes);
  } catch (const NoRoom& shortage) {
    throw std::runtime_error(strf(
        "that node has no memory for a copy: {}. Losing this node will cost the steps since the "
        "last checkpoint",
        shortage.what()));
  }

  void fill(const MemoryFile& memory, std::uint64_t bytes) {
    ::lseek(memory.fd(), 0, SEEK_SET);
    client_.read(bytes, [&](std::string_view block) {
      if (const auto error = write_all(memory.fd(), block))
        throw std::system_error(error, "it has no memory for a copy");
    });
  }

  static std::vector<RankFile> open(const SnapshotPart& part, const IndexPieces& pieces) {
    std::vector<RankFile> files;
    for (const int rank : pieces.ranks)
      std::ranges::move(open_files(part.files.at(rank), pieces.selection),
                        std::back_inserter(files));
    return files;
  }

  SnapshotPart find(const SnapshotId& id, int rank) const {
    if (auto part = shelf_.find(id, rank)) return std::move(*part);
    throw std::runtime_error("it no longer has that snapshot");
  }

  fs::path find(const HeldCheckpoint& checkpoint) const {
    if (auto path = shelf_.find_checkpoint(checkpoint)) return std::move(*path);
    throw std::runtime_error("it no longer has that checkpoint");
  }

  Shelf& shelf_;
  Connection& client_;
};

}  // namespace

double cpu_seconds() {
  timespec time{};
  ::clock_gettime(CLOCK_THREAD_CPUTIME_ID, &time);
  return static_cast<double>(time.tv_sec) + (static_cast<double>(time.tv_nsec) * 1e-9);
}

std::string key_for_copies(const std::string& secret) {
  return digest_of(hmac(secret, {"copies"}));
}

void serve_shelf(Shelf& shelf, const std::string& key, Connection client) {
  exchange_proofs(client, key, /*is_server=*/true);
  try {
    while (true) std::visit(Service(shelf, client), receive_value<Request>(client));
  } catch (const ConnectionError&) {
    return;
  } catch (const std::exception& error) {
    client.send({{"error", error.what()}});
  }
}

Peer::Peer(const CopyEndpoint& endpoint, const std::string& key, const std::stop_token& stop)
    : connection_(Connection::dial(endpoint.host, endpoint.port)),
      stop_(stop),
      cut_off_(stop, [this] { connection_.shut_down(); }) {
  exchange_proofs(connection_, key, /*is_server=*/false);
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
  send_value(connection_, Request(copy));
  const auto [metrics_there, wanted] = receive_value<CopyWanted>(connection_);
  for (const std::string& id : wanted)
    files.at(id).send_to(connection_, *part.files.at(rank_of(id)).at(id));
  std::optional<MetricsEnd> metrics;
  if (part.files.contains(0)) {
    const std::uint64_t position = metrics_there - std::min(metrics_there, kAmendableBytes);
    metrics = {position, shelf.read_metrics(part, position)};
  }
  send_value(connection_, metrics);
  receive_value<bool>(connection_);
  if (stop_.stop_requested()) throw Abandoned();
  send_value(connection_, true);
  return receive_value<double>(connection_);
}

Manifest Peer::index(const SnapshotId& id, const std::vector<int>& ranks, Selection selection) {
  send_value(connection_, Request(IndexPieces{id, ranks, selection}));
  return receive_value<Manifest>(connection_);
}

void Peer::read(const SnapshotId& id, const std::string& file, std::uint64_t position,
                std::span<char> bytes) {
  send_value(connection_, Request(ReadBytes{id, file, position, bytes.size()}));
  receive_value<std::uint64_t>(connection_);
  connection_.read(bytes);
}

Manifest Peer::fetch_files(const SnapshotId& id, const std::vector<int>& ranks, Selection selection,
                           Draft& draft) {
  send_value(connection_, Request(ExportPieces{{id, ranks, selection}}));
  for (std::string file; !(file = receive_value<std::string>(connection_)).empty();) {
    const std::optional<StoredFile> reused = draft.reuse(file);
    send_value(connection_, reused);
    if (reused) continue;
    receive_file(connection_, draft.path() / draft.place().name_for(file),
                 receive_value<std::uint64_t>(connection_));
  }
  auto index = receive_value<Manifest>(connection_);
  for (auto& [file, stored] : index.files) {
    if (stored.path.empty()) stored.path = draft.place().name_for(file);
  }
  return index;
}

std::uint32_t Peer::identify(const HeldCheckpoint& checkpoint) {
  send_value(connection_, Request(ReadManifest{checkpoint}));
  return crc32_of(receive_value<std::string>(connection_));
}

void Peer::fetch_checkpoint(const HeldCheckpoint& checkpoint, const CheckpointFolder& folder,
                            const std::shared_ptr<FrozenChecks>& checks) {
  send_value(connection_, Request(ReadCheckpoint{checkpoint}));
  Manifest manifest = parse_manifest(receive_value<std::string>(connection_));
  Draft draft(folder, manifest.info.step, checks);
  std::vector<std::string> wanted;
  for (auto& [id, file] : manifest.files) {
    const std::optional<StoredFile> reused = draft.reuse(id);
    file.path = reused ? reused->path : draft.place().name_for(wanted.emplace_back(id));
  }
  send_value(connection_, wanted);
  for (const std::string& id : wanted)
    receive_file(connection_, draft.path() / manifest.files[id].path, manifest.files[id].bytes);
  draft.commit(manifest);
}

std::string Peer::fetch_metrics(const HeldState& state) {
  send_value(connection_, Request(ReadMetrics{state}));
  return receive_value<std::string>(connection_);
}

}  // namespace dtrain::runtime
