#include "runtime/checkpoint/server.h"

#include <netdb.h>
#include <netinet/tcp.h>
#include <sys/socket.h>

#include <condition_variable>
#include <mutex>

#include <nlohmann/json.hpp>

#include "dtrain/random_id.h"
#include "dtrain/text.h"

namespace dtrain::runtime {
namespace {

using namespace std::chrono_literals;

// What a connection may cost before it has shown the token.
constexpr std::size_t kStrangersMessageBytes = 4096;
constexpr std::chrono::milliseconds kTimeToIntroduce = 10s;

constexpr std::size_t kMostBytesPerRequest = 4 << 20;

UniqueFd listen_on(const std::string& address) {
  const addrinfo hints{.ai_flags = AI_NUMERICHOST, .ai_socktype = SOCK_STREAM};
  errno = EADDRNOTAVAIL;
  for (const std::string& candidate :
       address.empty() ? std::vector<std::string>{"::", "0.0.0.0"} : std::vector{address}) {
    addrinfo* found = nullptr;
    if (::getaddrinfo(candidate.c_str(), "0", &hints, &found) != 0) continue;
    const std::unique_ptr<addrinfo, void (*)(addrinfo*)> owner(found, ::freeaddrinfo);
    UniqueFd socket(::socket(found->ai_family, SOCK_STREAM | SOCK_CLOEXEC, 0));
    const int on = 1;
    const int off = 0;
    ::setsockopt(socket.get(), IPPROTO_TCP, TCP_NODELAY, &on, sizeof on);
    ::setsockopt(socket.get(), IPPROTO_IPV6, IPV6_V6ONLY, &off, sizeof off);
    if (::bind(socket.get(), found->ai_addr, found->ai_addrlen) == 0 &&
        ::listen(socket.get(), SOMAXCONN) == 0)
      return socket;
  }
  throw_errno("cannot listen for other nodes' checkpoints on " + in_quotes(address));
}

std::uint16_t port_of(int socket) {
  sockaddr_in6 address{};  // the port is at the same place for IPv4
  socklen_t size = sizeof address;
  ::getsockname(socket, reinterpret_cast<sockaddr*>(&address), &size);
  return ntohs(address.sin6_port);
}

/// A name that a client gave must not lead out of the checkpoint folder.
std::string plain_name(const Json& value, std::string_view prefix = "") {
  std::string name = value;
  if (!name.starts_with(prefix) || contains(name, "/")) throw ConnectionError("a bad name");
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
    const std::optional<Json> request =
        client.try_receive(kTimeToIntroduce, kStrangersMessageBytes);
    if (!request || !equal_in_constant_time(request->at("token").get<std::string>(), token)) return;
    if (request->contains("checkpoint"))
      return serve_reads(client, folder / plain_name(request->at("checkpoint"), "step-"));
    const std::int64_t ticket = request->at("ticket");
    const std::scoped_lock lock(mutex);
    if (ticket > closed_ticket)
      deliveries.emplace(ticket, Delivery{std::move(client), request->at("ranks")});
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
    : listener_(listen_on(address)), shared_(std::make_shared<Shared>()) {
  endpoint_ = {host, port_of(listener_.get()), random_id() + random_id()};
  shared_->folder = folder;
  shared_->token = endpoint_.token;
  acceptor_ = std::jthread([this](const std::stop_token& stop) {
    while (!stop.stop_requested()) {
      UniqueFd socket(::accept4(listener_.get(), nullptr, nullptr, SOCK_CLOEXEC));
      try {
        if (!socket) throw_errno("cannot accept");
        std::thread([shared = shared_, client = Connection(std::move(socket))]() mutable {
          try {
            shared->serve(std::move(client));
          } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the client has gone
          }
        }).detach();
      } catch (const std::system_error&) {
        // Descriptors or threads have run out, and some may soon be free again.
        if (!stop.stop_requested()) std::this_thread::sleep_for(10ms);
      }
    }
  });
}

CheckpointServer::~CheckpointServer() {
  acceptor_.request_stop();
  ::shutdown(listener_.get(), SHUT_RDWR);
  close_ticket(std::numeric_limits<std::int64_t>::max());
}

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
