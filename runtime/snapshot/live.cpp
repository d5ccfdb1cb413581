#include "runtime/snapshot/live.h"

#include <poll.h>
#include <sys/socket.h>

#include <algorithm>

#include <nlohmann/json.hpp>

#include "dtrain/random_id.h"
#include "dtrain/text.h"

namespace dtrain::runtime {
namespace {

constexpr std::chrono::milliseconds kMoment(2);

std::string socket_of(const std::string& server) { return '\0' + ("dtrain/live/" + server); }

[[noreturn]] void throw_gone() {
  throw std::system_error(ECONNRESET, std::generic_category(),
                          "a rank went away while its state was being written");
}

}  // namespace

LiveFile LiveFile::of(const FileName& name, const Share& share,
                      const std::vector<std::size_t>& pieces, const TensorSource& source) {
  struct Span {
    std::uint64_t first = 0;
    Share::Origin origin;
  };
  const RankFileLayout layout = lay_out(share.pieces(pieces));
  std::map<std::uint64_t, Span> by_end;
  for (std::size_t at = 0; at < pieces.size(); ++at) {
    const Piece& piece = share.pieces()[pieces[at]];
    if (const std::uint64_t bytes = count_bytes(piece.type, piece.region); bytes > 0)
      by_end[layout.positions[at] + bytes] = {layout.positions[at], share.origins()[pieces[at]]};
  }
  const auto read = [header = layout.header, by_end, source](std::uint64_t at,
                                                             std::span<char> rest) {
    for (std::size_t count = 0; !rest.empty(); at += count, rest = rest.subspan(count)) {
      if (at < header.size()) {
        count = header.copy(rest.data(), rest.size(), at);
        continue;
      }
      const auto next = by_end.upper_bound(at);
      if (next == by_end.end()) throw std::out_of_range("a read beyond a snapshot's end");
      const auto& [first, origin] = next->second;
      count = std::min<std::uint64_t>(rest.size(), next->first - at);
      source({origin.tensor, origin.first_byte + at - first}, rest.first(count));
    }
  };
  return {name.text(), layout.bytes, read};
}

LiveServer::LiveServer(std::vector<LiveFile> files)
    : files_(std::move(files)),
      name_(random_id()),
      listener_(listen_on_abstract_socket(socket_of(name_))) {
  if (!listener_) throw std::runtime_error("cannot open a socket for a save");
}

void LiveServer::serve() {
  if (!client_) {
    pollfd waiting{listener_.get(), POLLIN, 0};
    if (::poll(&waiting, 1, kMoment.count()) <= 0) return;
    UniqueFd socket(::accept4(listener_.get(), nullptr, nullptr, SOCK_CLOEXEC));
    if (socket && is_own_user(socket.get())) client_.emplace(std::move(socket));
    return;
  }
  try {
    const std::optional<Json> request = client_->try_receive(kMoment);
    if (!request) return;
    if (!request->contains("file")) {
      std::vector<std::string> ids;
      std::ranges::transform(files_, std::back_inserter(ids), &LiveFile::id);
      return client_->send({{"files", ids}});
    }
    buffer_.resize(request->at("bytes"));
    files_.at(request->at("file")).read(request->at("position"), buffer_);
    client_->write(buffer_);
  } catch (const ConnectionError&) {
    client_.reset();
  }
}

std::vector<RankFile> open_live_files(const std::string& server, Selection selection) try {
  UniqueFd socket = connect_to_abstract_socket(socket_of(server));
  if (!socket || !is_own_user(socket.get())) throw_gone();
  const auto rank = std::make_shared<Connection>(std::move(socket));
  rank->send(Json::object());
  const Json ids = rank->receive().at("files");
  std::vector<RankFile> files;
  for (const Json& id : ids) {
    const auto read = [rank, file = files.size()](std::uint64_t position, std::span<char> bytes) {
      try {
        rank->send({{"file", file}, {"position", position}, {"bytes", bytes.size()}});
        rank->read(bytes);
      } catch (const ConnectionError&) {
        throw_gone();
      }
    };
    files.emplace_back(id.get<std::string>(), read, selection);
  }
  return files;
} catch (const ConnectionError&) {
  throw_gone();
}

}  // namespace dtrain::runtime
