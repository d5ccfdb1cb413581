#include "runtime/transfer/save.h"

#include <fstream>
#include <future>
#include <list>

#include "dtrain/text.h"
#include "runtime/checkpoint/lock.h"

namespace dtrain::runtime {
namespace {

// All nodes are told to save at the same moment, so one that has not called by then never will.
constexpr std::chrono::seconds kTimeToCall(60);

// A node says which files it has, and the home which of them it need not write again. The node then
// sends the others, unless it can write them itself, and at last its part of the manifest.
using Reused = std::map<std::string, StoredFile>;
struct FileFollows {
  std::string id;
  std::uint64_t bytes = 0;
};
struct Failure {
  std::string reason;
};
using Report = std::variant<std::vector<std::string>, FileFollows, Manifest, Failure>;

/// The files of one node, by rank.
class NodeFiles {
 public:
  explicit NodeFiles(const SaveRequest& request) {
    for (const auto& [rank, open] : request.snapshots) {
      for (RankFile& file : open()) {
        if (file.is_needed()) files_[rank].emplace_back(std::move(file));
      }
    }
  }

  std::vector<std::string> ids() const {
    std::vector<std::string> ids;
    for (const auto& [rank, files] : files_)
      std::ranges::transform(files, std::back_inserter(ids), &FileToStore::id);
    return ids;
  }

  /// Returns the node's part of the manifest. With `std::launch::async` the ranks' files go side by
  /// side, so that one is checksummed while another is synced.
  Manifest store(const Reused& reused, std::launch policy,
                 const std::function<StoredFile(const FileToStore&)>& write) const {
    std::vector<std::future<Manifest>> parts;
    parts.reserve(files_.size());
    for (const auto& of_rank : files_) {
      parts.push_back(std::async(policy, [&] {
        Manifest part;
        for (const FileToStore& file : of_rank.second)
          part.merge(file.index(reused.contains(file.id()) ? reused.at(file.id()) : write(file)));
        return part;
      }));
    }
    Manifest all;
    for (std::future<Manifest>& part : parts) all.merge(part.get());
    return all;
  }

  Manifest write(const Reused& reused, const fs::path& root, const DraftPlace& place,
                 const std::stop_token& stop) const {
    return store(reused, std::launch::async, [&](const FileToStore& file) {
      StoredFile stored;
      const std::string name = place.name_for(file.id());
      write_new_file(root / place.folder / name, [&](const ByteSink& write) {
        stored = file.copy_to([&](std::string_view bytes) {
          if (stop.stop_requested()) throw Abandoned();
          write(bytes);
        });
      });
      stored.path = name;
      return stored;
    });
  }

 private:
  std::map<int, std::vector<FileToStore>> files_;
};

Reused reuse(Draft& draft, const std::vector<std::string>& ids) {
  Reused reused;
  for (const std::string& id : ids) {
    if (const std::optional<StoredFile> file = draft.reuse(id)) reused[id] = *file;
  }
  return reused;
}

Manifest receive_delivery(Connection& node, Draft& draft) try {
  node.send(draft.place());
  while (true) {
    auto report = node.receive<Report>();
    if (const auto* ids = std::get_if<0>(&report)) node.send(reuse(draft, *ids));
    if (const auto* file = std::get_if<FileFollows>(&report))
      receive_file(node, draft.path() / draft.place().name_for(file->id), file->bytes);
    if (const auto* failure = std::get_if<Failure>(&report))
      throw std::runtime_error(failure->reason);
    if (auto* part = std::get_if<Manifest>(&report)) return std::move(*part);
  }
} catch (const ConnectionError&) {
  throw std::runtime_error("another node went away while it delivered its part");
}

/// The home's side of one save.
class Assembly {
 public:
  Assembly(const SaveRequest& request, TransferServer* server)
      : request_(request), server_(server) {}

  /// Ends the deliveries, which lets their threads end, before the draft does.
  ~Assembly() {
    if (server_ != nullptr) server_->close_ticket(request_.ticket);
    for (const auto& delivery : deliveries_) delivery.connection.shut_down();
  }
  Assembly(const Assembly&) = delete;
  Assembly& operator=(const Assembly&) = delete;

  /// Returns what to tell the user, if anything.
  std::string write(const std::stop_token& stop) {
    check_right(stop);
    Draft& draft =
        draft_.emplace(CheckpointFolder(request_.folder), request_.info.step, request_.checks);
    accept_deliveries(draft, stop);
    const std::stop_callback cut_off(stop, [this] {
      for (const auto& delivery : deliveries_) delivery.connection.shut_down();
    });
    const NodeFiles own(request_);
    Manifest manifest = own.write(reuse(draft, own.ids()), request_.folder, draft.place(), stop);
    manifest.info = request_.info;
    for (std::future<Manifest>& part : parts_) manifest.merge(part.get());
    check_right(stop);
    return draft.commit(manifest);
  }

  void tell_the_nodes() {
    for (auto& delivery : deliveries_) {
      try {
        delivery.connection.send(true);
      } catch (const ConnectionError&) {
        continue;  // its part is on the disk all the same
      }
    }
  }

 private:
  void check_right(const std::stop_token& stop) const {
    request_.fence->pass(stop);
    if (is_taken_away(request_.lock, request_.launch))
      throw std::runtime_error("another job has taken over " +
                               in_quotes(shown_path(request_.folder)));
  }

  void accept_deliveries(Draft& draft, const std::stop_token& stop) {
    for (auto ranks = std::ssize(request_.snapshots); ranks < request_.info.world_size;) {
      auto delivery = server_ == nullptr
                          ? std::nullopt
                          : server_->accept_delivery(request_.ticket, kTimeToCall, stop);
      if (!delivery) throw std::runtime_error("another node did not deliver its part");
      ranks += delivery->ranks;
      parts_.push_back(std::async(
          std::launch::async, receive_delivery,
          std::ref(deliveries_.emplace_back(std::move(*delivery)).connection), std::ref(draft)));
    }
  }

  const SaveRequest& request_;
  TransferServer* server_;
  std::optional<Draft> draft_;
  std::list<TransferServer::Delivery> deliveries_;
  std::vector<std::future<Manifest>> parts_;
};

std::string not_saved(const SaveRequest& request, std::string_view reason) {
  return strf("the checkpoint of step {} is not saved: {}", request.info.step, reason);
}

std::string what_is_left(const SaveRequest& request) {
  try {
    for (const auto& entry : CheckpointFolder(request.folder).list()) {
      if (entry.step < request.info.step)
        return strf("; that of step {} is still there", entry.step);
    }
    return "";
  } catch (const std::system_error&) {
    return "";
  }
}

/// The save before this one stays, since its upload may not have begun.
void make_room_in_outbox(const fs::path& outbox, const std::string& folder) {
  std::error_code ignored;
  std::vector<fs::path> earlier = list_directory(outbox);
  std::ranges::sort(earlier, std::greater(),
                    [&](const fs::path& one) { return fs::last_write_time(one, ignored); });
  for (std::size_t at = 1; at < earlier.size(); ++at) fs::remove_all(earlier[at], ignored);
  fs::create_directories(outbox / folder, ignored);
}

void deliver(const SaveRequest& request, Connection& home, const std::stop_token& stop) {
  const auto place = home.receive<DraftPlace>();
  const NodeFiles own(request);
  home.send(Report(own.ids()));
  const auto reused = home.receive<Reused>();
  const auto send = [&](const FileToStore& file) {
    home.send(Report(FileFollows{file.id(), file.bytes()}));
    // The uploader checks this file, and the home's takes its place if it is not whole.
    std::ofstream kept;
    if (!request.outbox.empty())
      kept.open(request.outbox / place.folder / place.name_for(file.id()));
    StoredFile stored = file.copy_to([&](std::string_view bytes) {
      home.write(bytes);
      kept << bytes;
    });
    stored.path = place.name_for(file.id());
    return stored;
  };
  std::error_code ignored;
  const bool sees_draft = fs::exists(request.folder / place.folder / place.marker, ignored);
  if (!sees_draft && !request.outbox.empty()) make_room_in_outbox(request.outbox, place.folder);
  home.send(Report(sees_draft ? own.write(reused, request.folder, place, stop)
                              : own.store(reused, std::launch::deferred, send)));
}

}  // namespace

SaveResult save_at_home(const SaveRequest& request, TransferServer* server,
                        const std::stop_token& stop) {
  Assembly assembly(request, server);
  SaveResult result{.is_saved = true};
  try {
    result.warning = assembly.write(stop);
  } catch (const std::exception& error) {
    if (stop.stop_requested()) return {};
    return {false, not_saved(request, error.what()) + what_is_left(request)};
  }
  try {
    const std::string note =
        CheckpointFolder(request.folder).prune(request.info.step, request.keep);
    if (result.warning.empty()) result.warning = note;
  } catch (const std::exception& error) {
    result.warning = strf("the checkpoint of step {} is saved, but older ones stay: {}",
                          request.info.step, error.what());
  }
  assembly.tell_the_nodes();
  return result;
}

SaveResult save_from_afar(const SaveRequest& request, const ServerEndpoint& home,
                          const std::stop_token& stop) {
  Connection* connection = nullptr;
  std::optional<Peer> peer;
  try {
    connection = &peer.emplace(home.node, home.key, stop)
                      .begin_delivery(request.ticket, static_cast<int>(request.snapshots.size()));
    try {
      deliver(request, *connection, stop);
    } catch (const std::system_error& error) {
      connection->send(Report(Failure{error.what()}));
      return {};
    }
    return {connection->receive<bool>()};
  } catch (const std::exception& error) {
    // Once we are connected, the home notices every failure, and knows best what caused it.
    return {false,
            connection != nullptr || stop.stop_requested() ? "" : not_saved(request, error.what())};
  }
}

}  // namespace dtrain::runtime
