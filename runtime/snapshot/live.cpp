#include "runtime/snapshot/live.h"

#include <algorithm>

#include "dtrain/random_id.h"
#include "dtrain/text.h"

namespace dtrain::runtime {
namespace {

constexpr std::chrono::milliseconds kMoment(2);

struct ReadLive {
  std::size_t file = 0;
  std::uint64_t position = 0;
  std::size_t count = 0;
};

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

void LiveServer::serve() try {
  if (!await_input(client_ ? client_->socket() : listener_.get(), kMoment)) return;
  if (client_) {
    const auto [file, position, count] = client_->receive<ReadLive>();
    buffer_.resize(count);
    files_.at(file).read(position, buffer_);
    client_->write(buffer_);
  } else if (UniqueFd socket = accept_from(listener_.get()); socket && is_own_user(socket.get())) {
    std::vector<std::string> ids;
    std::ranges::transform(files_, std::back_inserter(ids), &LiveFile::id);
    client_.emplace(std::move(socket)).send(ids);
  }
} catch (const ConnectionError&) {
  client_.reset();
}

std::vector<RankFile> open_live_files(const std::string& server, Selection selection) try {
  UniqueFd socket = connect_to_abstract_socket(socket_of(server));
  if (!socket || !is_own_user(socket.get())) throw_gone();
  const auto rank = std::make_shared<Connection>(std::move(socket));
  std::vector<RankFile> files;
  for (const std::string& id : rank->receive<std::vector<std::string>>()) {
    const auto read = [rank, file = files.size()](std::uint64_t position, std::span<char> bytes) {
      try {
        rank->send(ReadLive{file, position, bytes.size()});
        rank->read(bytes);
      } catch (const ConnectionError&) {
        throw_gone();
      }
    };
    files.emplace_back(id, read, selection);
  }
  return files;
} catch (const ConnectionError&) {
  throw_gone();
}

}  // namespace dtrain::runtime
