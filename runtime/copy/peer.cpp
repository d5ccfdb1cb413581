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
#include "runtime/wire.h"

namespace dtrain::runtime {
namespace {

// A line of metrics may be amended, so each copy sends this much of the end again.
constexpr std::uint64_t kAmendableBytes = 16 << 10;

struct LeaveCopy {
  SnapshotId id;
  int attempt = 0;
  CheckpointInfo info;
  bool has_shared = false;
  std::map<int, std::uint64_t> bytes;  // by rank
};
struct IndexPieces {
  SnapshotId id;
  int rank = 0;
  Selection selection = Selection::kOwn;
};
struct ExportPieces {
  IndexPieces pieces;
};
struct ReadBytes {
  SnapshotId id;
  int rank = 0;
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
  std::string folder;
};
using Request = std::variant<LeaveCopy, IndexPieces, ExportPieces, ReadBytes, ReadManifest,
                             ReadCheckpoint, ReadMetrics>;

struct MetricsEnd {
  std::uint64_t position = 0;
  std::string bytes;
};

template <class Value>
void send_value(Connection& connection, const Value& value) {
  const std::string bytes = wire::encode(value);
  connection.write(to_text({{"bytes", bytes.size()}}) + '\n' + bytes);
}

template <class Value>
Value receive_value(Connection& connection) {
  const Json head = connection.receive();
  if (head.contains("error")) throw ConnectionError(head.value("error", ""));
  std::string bytes;
  connection.read(head.at("bytes"), [&](std::string_view part) { bytes += part; });
  return wire::decode<Value>(bytes);
}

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

class Service {
 public:
  Service(Shelf& shelf, Connection& client) : shelf_(shelf), client_(client) {}

  void operator()(const LeaveCopy& copy) {
    if (copy.bytes.empty()) throw wire::MalformedMessage();
    const auto began = std::chrono::steady_clock::now();
    const std::string folder = copy.id.folder();
    send_value(client_, shelf_.count_metrics(folder, copy.attempt));
    SnapshotPart part{copy.id, copy.attempt, copy.info, {}, copy.has_shared, false, began};
    for (const auto& [rank, bytes] : copy.bytes)
      fill(*(part.files[rank] = shelf_.take_memory(rank)), bytes);
    const auto metrics = receive_value<std::optional<MetricsEnd>>(client_);
    send_value(client_, true);
    // The sender's memory was not copied for sending, so only it knows that nothing changed.
    receive_value<bool>(client_);
    if (metrics) shelf_.put_metrics(folder, copy.attempt, metrics->position, metrics->bytes);
    shelf_.put(std::move(part));
    send_value(client_, cpu_seconds());
  }

  void operator()(const IndexPieces& pieces) {
    const SnapshotPart part = find(pieces.id, pieces.rank);
    Manifest index = open(part, pieces).index();
    index.info = part.info;
    send_value(client_, index);
  }

  void operator()(const ExportPieces& request) {
    const auto& [id, rank, selection] = request.pieces;
    const SnapshotPart part = find(id, rank);
    const RankFile file = open(part, request.pieces);
    send_value(client_, file.bytes_to_store());
    Manifest index = file.copy_to([&](std::string_view bytes) { client_.write(bytes); });
    index.info = find(id, rank).info;  // which throws if the memory may have been reused meanwhile
    send_value(client_, index);
  }

  void operator()(const ReadBytes& read) {
    const SnapshotPart part = find(read.id, read.rank);
    send_value(client_, read.count);
    client_.write_from(part.files.at(read.rank)->fd(), read.position, read.count);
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
    std::vector<UniqueFd> files;
    files.reserve(manifest.files.size());
    for (const auto& file : manifest.files) files.push_back(open_file(path / file.first, O_RDONLY));
    send_value(client_, text);
    for (auto file = files.begin(); const auto& [name, sums] : manifest.files)
      client_.write_from((file++)->get(), 0, sums.bytes);
  }

  void operator()(const ReadMetrics& read) {
    send_value(client_, shelf_.read_metrics(read.folder, 0));
  }

 private:
  void fill(const MemoryFile& memory, std::uint64_t bytes) {
    constexpr const char* kFailure = "it has no memory for a copy";
    if (!may_grow_file_to(bytes)) throw std::system_error(EFBIG, std::generic_category(), kFailure);
    if (::ftruncate(memory.fd(), static_cast<off_t>(bytes)) != 0) throw_errno(kFailure);
    ::lseek(memory.fd(), 0, SEEK_SET);
    client_.read(bytes, [&](std::string_view block) {
      if (const auto error = write_all(memory.fd(), block))
        throw std::system_error(error, kFailure);
    });
  }

  static RankFile open(const SnapshotPart& part, const IndexPieces& pieces) {
    return {pieces.rank, part.files.at(pieces.rank)->path(), pieces.selection};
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
  std::vector<RankFile> files;
  for (const auto& [rank, memory] : part.files) {
    files.emplace_back(rank, memory->path(),
                       with_shared ? Selection::kOwnAndShared : Selection::kOwn);
    copy.bytes[rank] = files.back().bytes_to_store();
  }
  send_value(connection_, Request(copy));
  const auto metrics_there = receive_value<std::uint64_t>(connection_);
  for (const RankFile& file : files) file.send_to(connection_);
  std::optional<MetricsEnd> metrics;
  if (part.files.contains(0)) {
    const std::uint64_t position = metrics_there - std::min(metrics_there, kAmendableBytes);
    metrics = {position, shelf.read_metrics(part.id.folder(), position)};
  }
  send_value(connection_, metrics);
  receive_value<bool>(connection_);
  if (stop_.stop_requested()) throw Abandoned();
  send_value(connection_, true);
  return receive_value<double>(connection_);
}

Manifest Peer::index(const SnapshotId& id, int rank, Selection selection) {
  send_value(connection_, Request(IndexPieces{id, rank, selection}));
  return receive_value<Manifest>(connection_);
}

void Peer::read(const SnapshotId& id, int rank, std::uint64_t position, std::span<char> bytes) {
  send_value(connection_, Request(ReadBytes{id, rank, position, bytes.size()}));
  receive_value<std::uint64_t>(connection_);
  connection_.read(bytes);
}

Manifest Peer::fetch_file(const SnapshotId& id, int rank, Selection selection,
                          const fs::path& staging) {
  send_value(connection_, Request(ExportPieces{{id, rank, selection}}));
  receive_file(connection_, staging / rank_file_name(rank),
               receive_value<std::uint64_t>(connection_));
  return receive_value<Manifest>(connection_);
}

std::uint32_t Peer::identify(const HeldCheckpoint& checkpoint) {
  send_value(connection_, Request(ReadManifest{checkpoint}));
  return crc32_of(receive_value<std::string>(connection_));
}

void Peer::fetch_checkpoint(const HeldCheckpoint& checkpoint, const CheckpointFolder& folder) {
  send_value(connection_, Request(ReadCheckpoint{checkpoint}));
  Manifest manifest = parse_manifest(receive_value<std::string>(connection_));
  // The names are our own: a file that is not a rank's has no place here.
  std::map<std::string, std::uint64_t> files;
  for (int rank = 0; std::cmp_less(rank, manifest.files.size()); ++rank) {
    const auto file = manifest.files.find(rank_file_name(rank));
    if (file == manifest.files.end()) throw ConnectionError("its checkpoint has a foreign file");
    files[rank_file_name(rank)] = file->second.bytes;
  }
  folder.write(manifest.info.step, [&](const fs::path& staging) {
    for (const auto& [name, bytes] : files) receive_file(connection_, staging / name, bytes);
    return manifest;
  });
}

std::string Peer::fetch_metrics(const std::string& folder) {
  send_value(connection_, Request(ReadMetrics{folder}));
  return receive_value<std::string>(connection_);
}

}  // namespace dtrain::runtime
