#include "runtime/transfer/server.h"

#include <fcntl.h>
#include <sys/socket.h>
#include <unistd.h>

#include <condition_variable>
#include <ctime>

#include "dtrain/run_directory.h"
#include "dtrain/text.h"
#include "runtime/checkpoint/file_name.h"
#include "runtime/checkpoint/reader.h"
#include "runtime/snapshot/room.h"
#include "runtime/transfer/requests.h"

namespace dtrain::runtime {
namespace {

/// A name that a client gave must not lead out of the checkpoint folder.
std::string plain_name(const std::string& name, std::string_view prefix = "") {
  if (!name.starts_with(prefix) || (contains(name, "/") && !name_in_path(name)))
    throw ConnectionError("a bad name");
  return name;
}

class Service {
 public:
  Service(Shelf* shelf, fs::path folder, Connection& client)
      : shelf_(shelf), folder_(std::move(folder)), client_(client) {}

  void operator()(const LeaveCopy& copy) {
    if (copy.bytes.empty()) throw wire::MalformedMessage();
    const auto began = std::chrono::steady_clock::now();
    SnapshotPart part{copy.id, copy.attempt, copy.info, {}, copy.has_shared, false, began};
    const SharedText earlier = shelf_->find_metrics(part);
    CopyWanted wanted{earlier.size()};
    MemoryFiles files;
    for (const auto& [id, bytes] : copy.bytes) {
      auto& memory = files[id] = shelf_->find_frozen(part, id);
      if (!memory) make_room(*(memory = shelf_->take_memory(wanted.files.emplace_back(id))), bytes);
      part.files[rank_of(id)][id] = memory;
    }
    client_.send(wanted);
    for (const std::string& id : wanted.files) fill(*files[id], copy.bytes.at(id));
    const auto metrics = client_.receive<std::optional<MetricsEnd>>();
    client_.send(true);
    // The sender's memory was not copied for sending, so only it knows that nothing changed.
    client_.receive<bool>();
    if (metrics) part.metrics.emplace(earlier).replace_from(metrics->position, metrics->bytes);
    shelf_->put(std::move(part));
    client_.send(cpu_seconds());
  }

  void operator()(const IndexPieces& pieces) {
    const SnapshotPart part = find(pieces.id, pieces.ranks.at(0));
    Manifest index{.info = part.info};
    for (const RankFile& file : open(part, pieces)) index.merge(file.index());
    client_.send(index);
  }

  // The other node answers each file's id with its own entry for it, if it has that file already.
  void operator()(const ExportPieces& request) {
    const IndexPieces& pieces = request.pieces;
    const SnapshotPart part = find(pieces.id, pieces.ranks.at(0));
    Manifest index;
    for (RankFile& opened : open(part, pieces)) {
      const FileToStore file(std::move(opened));
      client_.send(file.id());
      auto stored = client_.receive<std::optional<StoredFile>>();
      if (!stored) {
        client_.send(file.bytes());
        stored = file.copy_to([&](std::string_view bytes) { client_.write(bytes); });
      }
      index.merge(file.index(*stored));
    }
    client_.send(std::string());
    // This throws if the memory may have been reused meanwhile.
    index.info = find(pieces.id, pieces.ranks[0]).info;
    client_.send(index);
  }

  void operator()(const ReadBytes& read) {
    const int rank = rank_of(read.file);
    const auto memory = find(read.id, rank).files.at(rank).at(read.file);
    client_.send(read.count);
    client_.write_from(memory->fd(), read.position, read.count);
  }

  void operator()(const ReadManifest& read) {
    client_.send(read_file(find(read.checkpoint) / kManifestName));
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
    client_.send(text);
    for (const std::string& id : client_.receive<std::vector<std::string>>())
      client_.write_from(files.at(id).get(), 0, manifest.files.at(id).bytes);
  }

  void operator()(const ReadMetrics& read) {
    const auto* const id = std::get_if<SnapshotId>(&read.state);
    client_.send(id != nullptr ? shelf_->read_metrics(find(*id, 0), 0)
                               : shelf_->read_metrics(find(std::get<HeldCheckpoint>(read.state))));
  }

  void operator()(const ReadFile& read) {
    if (read.count > kMostBytesOfARead) throw wire::MalformedMessage();
    const std::string file = plain_name(read.file);
    LocalFiles& files =
        checkpoints_.try_emplace(read.checkpoint, folder_ / plain_name(read.checkpoint, "step-"))
            .first->second;
    buffer_.resize(read.count);
    try {
      files.read(file, read.position, buffer_);
    } catch (const std::runtime_error& error) {
      const bool is_damage = dynamic_cast<const DamagedCheckpoint*>(&error) != nullptr;
      return client_.send(std::optional(Unreadable{error.what(), is_damage}));
    }
    client_.send(std::optional<Unreadable>());
    client_.write(buffer_);
  }

  void operator()(const Deliver& /*deliver*/) {}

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
    if (auto part = shelf_->find(id, rank)) return std::move(*part);
    throw std::runtime_error("it no longer has that snapshot");
  }

  fs::path find(const HeldCheckpoint& checkpoint) const {
    if (auto path = shelf_->find_checkpoint(checkpoint)) return std::move(*path);
    throw std::runtime_error("it no longer has that checkpoint");
  }

  Shelf* shelf_;
  fs::path folder_;
  Connection& client_;
  std::map<std::string, LocalFiles> checkpoints_;
  std::string buffer_;
};

}  // namespace

double cpu_seconds() {
  timespec time{};
  ::clock_gettime(CLOCK_THREAD_CPUTIME_ID, &time);
  return static_cast<double>(time.tv_sec) + (static_cast<double>(time.tv_nsec) * 1e-9);
}

struct TransferServer::Shared {
  void serve(UniqueFd socket) try {
    Connection client(std::move(socket));
    client.shake_hands(Handshake::Side::kServer, options.key);
    try {
      Service service(options.shelf.get(), options.folder, client);
      auto request = receive(client);
      for (; !std::holds_alternative<Deliver>(request); request = receive(client))
        std::visit(service, request);
      const auto [ticket, ranks] = std::get<Deliver>(request);
      const std::scoped_lock lock(mutex);
      if (ticket > closed_ticket) deliveries.emplace(ticket, Delivery{std::move(client), ranks});
      arrived.notify_all();
    } catch (const ConnectionError&) {
      throw;
    } catch (const std::exception& error) {
      client.send_error(error.what());
    }
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the client has gone
  }

  TransferRequest receive(Connection& client) const {
    auto request = client.receive<TransferRequest>();
    const bool is_about_folder =
        std::holds_alternative<ReadFile>(request) || std::holds_alternative<Deliver>(request);
    if (is_about_folder ? options.folder.empty() : !options.shelf)
      throw std::runtime_error("that is not served here");
    return request;
  }

  Options options;
  std::mutex mutex;
  std::condition_variable_any arrived;
  std::multimap<std::int64_t, Delivery> deliveries;
  std::int64_t closed_ticket = 0;
};

TransferServer::TransferServer(const ListeningAddress& address, Options options)
    : shared_(std::make_shared<Shared>(std::move(options))),
      listener_(listen_on(address.own)),
      endpoint_{{address.host, port_of(listener_)}, shared_->options.key} {
  acceptor_ = std::jthread([this](const std::stop_token& stop) {
    while (!stop.stop_requested()) {
      try {
        UniqueFd socket = accept_from(listener_.get());
        if (!socket) throw_errno("cannot accept");
        std::thread(&Shared::serve, shared_, std::move(socket)).detach();
      } catch (const std::system_error&) {
        if (!stop.stop_requested()) std::this_thread::sleep_for(kPauseAfterFailedAccept);
      }
    }
  });
}

TransferServer::~TransferServer() {
  acceptor_.request_stop();
  ::shutdown(listener_.get(), SHUT_RDWR);
  close_ticket(std::numeric_limits<std::int64_t>::max());
}

std::optional<TransferServer::Delivery> TransferServer::accept_delivery(
    std::int64_t ticket, std::chrono::seconds patience, const std::stop_token& stop) {
  std::unique_lock lock(shared_->mutex);
  auto& deliveries = shared_->deliveries;
  if (!shared_->arrived.wait_for(lock, stop, patience, [&] { return deliveries.contains(ticket); }))
    return std::nullopt;
  return std::move(deliveries.extract(ticket).mapped());
}

void TransferServer::close_ticket(std::int64_t ticket) {
  const std::scoped_lock lock(shared_->mutex);
  shared_->closed_ticket = std::max(shared_->closed_ticket, ticket);
  auto& deliveries = shared_->deliveries;
  deliveries.erase(deliveries.begin(), deliveries.upper_bound(ticket));
}

}  // namespace dtrain::runtime
