#include "runtime/checkpoint/save.h"

#include <future>
#include <list>

#include <nlohmann/json.hpp>

#include "dtrain/text.h"
#include "runtime/checkpoint/lock.h"
#include "runtime/checkpoint/rank_file.h"

namespace dtrain::runtime {
namespace {

// All nodes are told to save at the same moment, so one that has not called by then never will.
constexpr std::chrono::seconds kTimeToCall(60);

Manifest write_rank_file(int rank, const fs::path& source, const fs::path& staging,
                         const std::stop_token& stop) {
  const RankFile snapshot(rank, source, Selection::kStored);
  Manifest index;
  replace_file(staging / rank_file_name(rank), Durability::kPowerLoss, [&](const ByteSink& write) {
    index = snapshot.copy_to([&](std::string_view bytes) {
      if (stop.stop_requested()) throw Abandoned();
      write(bytes);
    });
  });
  return index;
}

/// Side by side, so that one file is checksummed while another is synced.
std::vector<std::future<Manifest>> write_rank_files(const SaveRequest& request,
                                                    const fs::path& staging,
                                                    const std::stop_token& stop) {
  std::vector<std::future<Manifest>> files;
  files.reserve(request.snapshots.size());
  for (const auto& [rank, source] : request.snapshots)
    files.push_back(std::async(std::launch::async, write_rank_file, rank, source, staging, stop));
  return files;
}

Manifest receive_delivery(CheckpointServer::Delivery& delivery, const fs::path& staging) {
  Connection& node = delivery.connection;
  Manifest received;
  try {
    node.send({{"staging", staging.filename().native()}});
    while (std::ssize(received.files) < delivery.ranks) {
      const Json message = node.receive();
      if (message.contains("error")) throw std::runtime_error(message.value("error", ""));
      if (message.contains("bytes")) {
        receive_file(node, staging / rank_file_name(message.at("rank")), message["bytes"]);
      } else {
        received.merge(parse_manifest(message.at("index").get<std::string>()));
      }
    }
  } catch (const ConnectionError&) {
    throw std::runtime_error("another node went away while it delivered its part");
  }
  return received;
}

/// The home's side of one save.
class Assembly {
 public:
  Assembly(const SaveRequest& request, CheckpointServer* server)
      : request_(request),
        folder_(request.folder),
        server_(server),
        manifest_{.info = request.info} {}

  /// Ends the deliveries, which lets their threads end, and removes what was not published.
  ~Assembly() {
    if (server_ != nullptr) server_->close_ticket(request_.ticket);
    for (const auto& delivery : deliveries_) delivery.connection.shut_down();
    parts_.clear();
    std::error_code ignored;
    if (!staging_.empty()) fs::remove_all(staging_, ignored);
  }
  Assembly(const Assembly&) = delete;
  Assembly& operator=(const Assembly&) = delete;

  /// Returns what to tell the user, if anything.
  std::string write(const std::stop_token& stop) {
    check_right(stop);
    staging_ = folder_.begin(request_.info.step);
    accept_deliveries(stop);
    const std::stop_callback cut_off(stop, [this] {
      for (const auto& delivery : deliveries_) delivery.connection.shut_down();
    });
    for (auto& file : write_rank_files(request_, staging_, stop)) manifest_.merge(file.get());
    for (std::future<Manifest>& part : parts_) manifest_.merge(part.get());
    check_right(stop);
    return folder_.publish(staging_, manifest_);
  }

  void tell_the_nodes() {
    for (auto& delivery : deliveries_) {
      try {
        delivery.connection.send({{"saved", true}});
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

  void accept_deliveries(const std::stop_token& stop) {
    for (auto ranks = std::ssize(request_.snapshots); ranks < request_.info.world_size;) {
      auto delivery = server_ == nullptr
                          ? std::nullopt
                          : server_->accept_delivery(request_.ticket, kTimeToCall, stop);
      if (!delivery) throw std::runtime_error("another node did not deliver its part");
      ranks += delivery->ranks;
      parts_.push_back(std::async(std::launch::async, receive_delivery,
                                  std::ref(deliveries_.emplace_back(std::move(*delivery))),
                                  staging_));
    }
  }

  const SaveRequest& request_;
  CheckpointFolder folder_;
  CheckpointServer* server_;
  Manifest manifest_;
  fs::path staging_;
  std::list<CheckpointServer::Delivery> deliveries_;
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

void deliver(const SaveRequest& request, Connection& home, const std::stop_token& stop) {
  const fs::path staging = request.folder / home.receive().at("staging").get<std::string>();
  if (std::error_code ignored; fs::is_directory(staging, ignored)) {
    for (auto& file : write_rank_files(request, staging, stop))
      home.send({{"index", write_manifest(file.get())}});
    return;
  }
  for (const auto& [rank, path] : request.snapshots) {
    const RankFile snapshot(rank, path, Selection::kStored);
    home.send({{"rank", rank}, {"bytes", snapshot.bytes_to_store()}});
    const Manifest index = snapshot.copy_to([&](std::string_view bytes) { home.write(bytes); });
    home.send({{"index", write_manifest(index)}});
  }
}

}  // namespace

void receive_file(Connection& node, const fs::path& path, std::uint64_t bytes) {
  replace_file(path, Durability::kPowerLoss,
               [&](const ByteSink& write) { node.read(bytes, write); });
}

SaveResult save_at_home(const SaveRequest& request, CheckpointServer* server,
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
  std::optional<Connection> connection;
  try {
    connection = home.call({{"ticket", request.ticket}, {"ranks", request.snapshots.size()}});
    const std::stop_callback cut_off(stop, [&] { connection->shut_down(); });
    try {
      deliver(request, *connection, stop);
    } catch (const std::system_error& error) {
      connection->send({{"error", error.what()}});
      return {};
    }
    return {connection->receive().value("saved", false)};
  } catch (const std::exception& error) {
    // Once we are connected, the home notices every failure, and knows best what caused it.
    return {false, connection ? "" : not_saved(request, error.what())};
  }
}

}  // namespace dtrain::runtime
