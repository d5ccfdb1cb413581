#include "runtime/checkpoint/server.h"

#include <condition_variable>
#include <mutex>

#include <nlohmann/json.hpp>

#include "dtrain/random_id.h"
#include "dtrain/text.h"
#include "runtime/checkpoint/file_name.h"

namespace dtrain::runtime {
namespace {

constexpr std::size_t kMostBytesPerRequest = 4 << 20;

/// A name that a client gave must not lead out of the checkpoint folder.
std::string plain_name(const Json& value, std::string_view prefix = "") {
  std::string name = value;
  if (!name.starts_with(prefix) || (contains(name, "/") && !name_in_path(name)))
    throw ConnectionError("a bad name");
  return name;
}

void serve_reads(Connection& client, const fs::path& checkpoint) {
  LocalFiles files(checkpoint);
  std::string bytes;
  while (true) {
    const Json request = client.receive();
    const std::string file = plain_name(request.at("file"));
    bytes.resize(std::min(request.at("bytes").get<std::size_t>(), kMostBytesPerRequest));
    try {
      files.read(file, request.at("position"), bytes);
    } catch (const std::runtime_error& error) {
      const bool is_damage = dynamic_cast<const DamagedCheckpoint*>(&error) != nullptr;
      client.send({{"error", error.what()}, {"damaged", is_damage}});
      continue;
    }
    client.send({{"bytes", bytes.size()}});
    client.write(bytes);
  }
}

}  // namespace

Json ServerEndpoint::to_json() const { return {{"host", host}, {"port", port}, {"token", token}}; }

ServerEndpoint ServerEndpoint::from_json(const Json& fields) {
  return {fields.at("host"), fields.at("port"), fields.at("token")};
}

Connection ServerEndpoint::call(Json request) const {
  Connection connection = Connection::dial(host, port);
  request["token"] = token;
  connection.send(request);
  return connection;
}

struct CheckpointServer::Shared {
  void serve(Connection client) {
    const Json request = client.receive_from_stranger();
    if (!equal_in_constant_time(request.at("token").get<std::string>(), token)) return;
    if (request.contains("checkpoint"))
      return serve_reads(client, folder / plain_name(request.at("checkpoint"), "step-"));
    const std::int64_t ticket = request.at("ticket");
    const std::scoped_lock lock(mutex);
    if (ticket > closed_ticket)
      deliveries.emplace(ticket, Delivery{std::move(client), request.at("ranks")});
    arrived.notify_all();
  }

  fs::path folder;
  std::string token;
  std::mutex mutex;
  std::condition_variable_any arrived;
  std::multimap<std::int64_t, Delivery> deliveries;
  std::int64_t closed_ticket = 0;
};

CheckpointServer::CheckpointServer(const fs::path& folder, const std::string& address,
                                   const std::string& host)
    : shared_(std::make_shared<Shared>(folder, random_id() + random_id())),
      listener_(address, std::bind_front(&Shared::serve, shared_)),
      endpoint_{host, listener_.port(), shared_->token} {}

CheckpointServer::~CheckpointServer() { close_ticket(std::numeric_limits<std::int64_t>::max()); }

std::optional<CheckpointServer::Delivery> CheckpointServer::accept_delivery(
    std::int64_t ticket, std::chrono::seconds patience, const std::stop_token& stop) {
  std::unique_lock lock(shared_->mutex);
  auto& deliveries = shared_->deliveries;
  if (!shared_->arrived.wait_for(lock, stop, patience, [&] { return deliveries.contains(ticket); }))
    return std::nullopt;
  return std::move(deliveries.extract(ticket).mapped());
}

void CheckpointServer::close_ticket(std::int64_t ticket) {
  const std::scoped_lock lock(shared_->mutex);
  shared_->closed_ticket = std::max(shared_->closed_ticket, ticket);
  auto& deliveries = shared_->deliveries;
  deliveries.erase(deliveries.begin(), deliveries.upper_bound(ticket));
}

RemoteFiles::RemoteFiles(const ServerEndpoint& home, const std::string& name)
    : connection_(home.call({{"checkpoint", name}})) {}

void RemoteFiles::read(const std::string& file, std::uint64_t position, std::span<char> bytes) {
  while (!bytes.empty()) {
    const std::span<char> part = bytes.first(std::min(bytes.size(), kMostBytesPerRequest));
    connection_.send({{"file", file}, {"position", position}, {"bytes", part.size()}});
    const Json reply = connection_.receive();
    if (reply.value("damaged", false)) throw DamagedCheckpoint(reply.value("error", ""));
    if (reply.contains("error")) throw std::runtime_error(reply.value("error", ""));
    connection_.read(part);
    position += part.size();
    bytes = bytes.subspan(part.size());
  }
}

}  // namespace dtrain::runtime
