#include "runtime/storage/tree.h"

#include <poll.h>
#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <set>
#include <thread>

#include "dtrain/random_id.h"
#include "dtrain/text.h"
#include "runtime/ipc/digest.h"
#include "runtime/ipc/handshake.h"
#include "runtime/ipc/inbox.h"
#include "runtime/ipc/wire.h"
#include "runtime/rank/progress.h"

namespace dtrain::runtime {
namespace {

using TreeClock = std::chrono::steady_clock;

constexpr std::chrono::minutes kTimeForDisks(30);
// A rank whose time is up asks its parent who is missing, and gives each level this long to answer.
constexpr std::chrono::milliseconds kTimeToAnswer(500);
constexpr const char* kFirstSubject = "the first check-in";

struct Root {
  std::string token;
  std::string host;
  std::uint16_t port = 0;
};

struct Part {
  int rank = 0;
  std::string bytes;
};

/// Returns false if the time is up before any socket has something to read.
bool await_any(std::vector<pollfd>& sockets, TreeClock::time_point deadline) {
  while (true) {
    const auto left = std::chrono::ceil<std::chrono::milliseconds>(deadline - TreeClock::now());
    const int milliseconds = static_cast<int>(std::clamp<std::int64_t>(left.count(), 0, 60'000));
    if (::poll(sockets.data(), sockets.size(), milliseconds) > 0) return true;
    if (milliseconds == 0) return false;
  }
}

void watch(const auto& links, std::vector<pollfd>& sockets) {
  for (const auto& link : links) sockets.push_back({link.socket.get(), POLLIN});
}

/// `ready` is where `watch` has put those links. Returns the place after them.
auto read_ready(auto& links, std::vector<pollfd>::iterator ready) {
  for (auto& link : links) {
    if ((ready++)->revents != 0) link.read();
  }
  return ready;
}

int first_not_in(const std::set<int>& ranks) {
  int missing = 0;
  while (ranks.contains(missing)) ++missing;
  return missing;
}

}  // namespace

struct Tree::Frame {
  enum class Kind { kJoined, kPart, kAnswer, kOverdue, kSilent, kGone };

  Kind kind = Kind::kJoined;
  std::int64_t round = 0;
  int rank = 0;
  std::string subject;
  std::string bytes;
};

struct Tree::Link {
  /// The peer's end shows when the link is read, so sending reports nothing.
  void send(const Frame& frame) const { send_all(socket.get(), wire::frame(wire::encode(frame))); }

  void read() {
    is_closed = unread.read_from(socket.get(), /*waits=*/false) == Inbox::Read::kClosed;
  }

  std::optional<Frame> take() {
    const auto frame = unread.take_frame();
    return frame ? std::optional(wire::decode<Frame>(frame->bytes)) : std::nullopt;
  }

  /// Returns whether it has proved to be a rank. One that cannot any more is closed.
  bool has_said_hello() try {
    Handshake& handshake = greeted_with.value();
    while (const auto frame = unread.take_frame(Handshake::kMostBytes)) {
      if (!handshake.is_greeted()) {
        handshake.on_greeting(frame->bytes);
        continue;
      }
      const auto hello = handshake.verify(frame->bytes);
      if (hello) rank = wire::decode<int>(*hello);
      is_closed = !hello;
      return !is_closed;
    }
    return false;
  } catch (const std::runtime_error&) {
    is_closed = true;
    return false;
  }

  UniqueFd socket;
  int rank = -1;
  std::optional<Handshake> greeted_with;
  Inbox unread;
  bool is_closed = false;
};

struct Tree::Round {
  std::int64_t number = 0;
  std::string subject;
  Duration limit;
  Time deadline = TreeClock::now() + limit;
};

Tree::Tree(const Options& options, const ListeningAddress& address,
           std::function<void(const LostRank&)> on_loss)
    : rank_(options.rank),
      size_(options.size),
      timeout_(options.timeout),
      on_loss_(std::move(on_loss)) {
  const CheckingIn checking_in;
  if (size_ > 1) join(options, address);
}

Tree::~Tree() = default;

// The first rank of a machine to take a name leads the others there, so nobody needs to know which
// ranks share one.
void Tree::join(const Options& options, const ListeningAddress& address) {
  const auto name_for = [](const Root& root) {
    return '\0' + strf("dtrain/ranks/{}/{}", ::geteuid(), digest_of(root.token).substr(0, 32));
  };
  std::vector<UniqueFd> listeners;
  Root root;
  if (rank_ == 0) {
    if (size_ > 256) raise_descriptor_limit();
    root = {random_id() + random_id(), address.host};
    listeners.push_back(listen_on_abstract_socket(name_for(root)));
    root.port = port_of(listeners.emplace_back(listen_on(address.own)));
  }
  root = wire::decode<Root>(options.broadcast(wire::encode(root)));
  Round round{0, kFirstSubject, timeout_};
  while (rank_ != 0 && !parent_) {
    if (UniqueFd leader = connect_to_abstract_socket(name_for(root));
        leader && is_own_user(leader.get())) {
      parent_ = std::make_unique<Link>(std::move(leader), 0);
    } else if (UniqueFd listener = listen_on_abstract_socket(name_for(root))) {
      listeners.push_back(std::move(listener));
      try {
        parent_ = std::make_unique<Link>(connect_to(root.host, root.port), 0);
      } catch (const ConnectionError& error) {
        fail({.kind = Frame::Kind::kGone,
              .bytes = strf("rank 0 cannot be reached: {}", error.what())});
      }
    } else if (TreeClock::now() > round.deadline) {
      throw std::runtime_error("another user's process has taken the name of the ranks' socket");
    } else {
      std::this_thread::sleep_for(std::chrono::milliseconds(1));
    }
  }
  if (parent_) greet_parent(root.token, round);
  if (!listeners.empty()) admit(listeners, root.token, round);
  if (parent_) await_answer(round);
  tell_children({Frame::Kind::kAnswer, 0, rank_});
}

void Tree::greet_parent(const std::string& token, const Round& round) {
  std::optional<Inbox::Message> greeting;
  while (!(greeting = parent_->unread.take_frame(Handshake::kMostBytes))) {
    if (parent_->is_closed) lose(*parent_, round.subject);
    if (!listen(round.deadline)) miss(0, round);
  }
  Handshake handshake(Handshake::Side::kClient, token);
  handshake.on_greeting(greeting->bytes);
  send_all(parent_->socket.get(),
           wire::frame(handshake.greeting()) + wire::frame(handshake.sign(wire::encode(rank_))));
}

/// Returns once all ranks are there, or this one's parent has something to say.
void Tree::admit(const std::vector<UniqueFd>& listeners, const std::string& token,
                 const Round& round) {
  std::set<int> present{rank_};
  std::list<Link> strangers;
  while (std::ssize(present) < size_) {
    std::vector<pollfd> sockets{{parent_ ? parent_->socket.get() : -1, POLLIN}};
    for (const UniqueFd& listener : listeners) sockets.push_back({listener.get(), POLLIN});
    watch(children_, sockets);
    watch(strangers, sockets);
    if (!await_any(sockets, round.deadline) && !parent_) miss(first_not_in(present), round);
    if (parent_ && (sockets[0].revents != 0 || TreeClock::now() >= round.deadline)) return;

    read_ready(strangers, read_ready(children_, sockets.begin() + 1 + std::ssize(listeners)));
    for (const int rank : take_arrivals(strangers, round)) {
      present.insert(rank);
      if (parent_) parent_->send({Frame::Kind::kJoined, 0, rank});
    }
    for (std::size_t at = 0; at < listeners.size(); ++at) {
      if (sockets[at + 1].revents == 0) continue;
      UniqueFd socket = accept_from(listeners[at].get());
      if (!socket && errno == EMFILE) throw_errno("cannot accept the other ranks");
      const Handshake handshake(Handshake::Side::kServer, token);
      send_all(socket.get(), wire::frame(handshake.greeting()));
      strangers.push_back({std::move(socket), -1, handshake});
    }
  }
}

/// Makes children of the strangers that have proved to be ranks. Returns the ranks that are new.
std::vector<int> Tree::take_arrivals(std::list<Link>& strangers, const Round& round) {
  std::vector<int> arrived;
  for (auto next = strangers.begin(); next != strangers.end();) {
    const auto stranger = next++;
    if (stranger->has_said_hello()) {
      arrived.push_back(stranger->rank);
      children_.splice(children_.end(), strangers, stranger);
    } else if (stranger->is_closed || !stranger->socket) {
      strangers.erase(stranger);
    }
  }
  for (Link& child : children_) {
    while (const std::optional<Frame> frame = child.take()) {
      if (frame->kind == Frame::Kind::kJoined) arrived.push_back(frame->rank);
      if (frame->kind >= Frame::Kind::kSilent) fail(*frame);
    }
    if (child.is_closed) lose(child, round.subject);
  }
  return arrived;
}

std::string Tree::exchange(const std::string& subject, Wait wait, const Merge& merge,
                           const std::function<std::string()>& pass_on) {
  if (loss_) throw LostRank(*loss_);
  // While another thread waits here, the program goes on, and may itself be what hangs.
  std::optional<CheckingIn> checking_in;
  if (std::this_thread::get_id() == thread_) checking_in.emplace();
  Round round{++rounds_, subject, wait == Wait::kForDisks ? timeout_ + kTimeForDisks : timeout_};
  collect(round, merge);
  Frame answer{Frame::Kind::kAnswer, round.number, rank_};
  if (parent_) {
    parent_->send({Frame::Kind::kPart, round.number, rank_, subject, pass_on()});
    answer.bytes = await_answer(round);
  } else {
    answer.bytes = pass_on();
  }
  tell_children(answer);
  return std::move(answer.bytes);
}

/// Waits for any neighbour, and reads what has come. Returns false if the time is up.
bool Tree::listen(Time deadline) {
  std::vector<pollfd> sockets{{parent_ ? parent_->socket.get() : -1, POLLIN}};
  watch(children_, sockets);
  if (!await_any(sockets, deadline)) return false;
  if (sockets[0].revents != 0) parent_->read();
  read_ready(children_, sockets.begin() + 1);
  return true;
}

/// The link's next frame of this round, unless that only says that the round is overdue.
std::optional<Tree::Frame> Tree::next_from(Link& link, Round& round) {
  while (std::optional<Frame> frame = link.take()) {
    if (frame->kind >= Frame::Kind::kSilent) fail(*frame);
    if (frame->round != round.number) continue;
    if (frame->kind != Frame::Kind::kOverdue) return frame;
    round.deadline = std::min(round.deadline, TreeClock::now());
  }
  if (link.is_closed) lose(link, round.subject);
  return std::nullopt;
}

void Tree::collect(Round& round, const Merge& merge) {
  std::set<int> missing;
  for (const Link& child : children_) missing.insert(child.rank);
  for (std::optional<Time> last_chance; !missing.empty();) {
    for (Link& child : children_) {
      while (const std::optional<Frame> part = next_from(child, round)) {
        if (part->subject != round.subject) {
          throw InputError(
              strf("rank {} is at {} while rank {} is at {}; every rank must make the "
                   "same calls to its Checkpointer, and take as many steps",
                   child.rank, part->subject, rank_, round.subject));
        }
        merge(part->bytes);
        missing.erase(child.rank);
      }
    }
    if (parent_) next_from(*parent_, round);
    if (missing.empty() || listen(last_chance.value_or(round.deadline))) continue;
    if (last_chance || parent_) miss(*missing.begin(), round);
    // One that leads a machine may only be waiting for a rank of its own, and will now say which.
    tell_children({Frame::Kind::kOverdue, round.number, rank_});
    last_chance = TreeClock::now() + kTimeToAnswer;
  }
}

std::string Tree::await_answer(Round& round) {
  for (std::optional<Time> last_chance;;) {
    if (std::optional<Frame> answer = next_from(*parent_, round)) {
      parent_->rank = answer->rank;
      return std::move(answer->bytes);
    }
    for (Link& child : children_) next_from(child, round);
    if (listen(last_chance.value_or(round.deadline))) continue;
    if (last_chance) miss(parent_->rank, round);
    parent_->send({Frame::Kind::kOverdue, round.number, rank_});
    last_chance = TreeClock::now() + ((parent_->rank == 0 ? 2 : 3) * kTimeToAnswer);
  }
}

void Tree::tell_children(const Frame& frame) {
  for (const Link& child : children_) child.send(frame);
}

void Tree::miss(int rank, const Round& round) {
  const std::chrono::duration<double> limit = round.limit;
  fail({.kind = Frame::Kind::kSilent,
        .bytes = strf("rank {} did not come to {} within {}", rank, round.subject,
                      format_seconds(limit.count()))});
}

void Tree::lose(const Link& link, const std::string& subject) {
  fail({.kind = Frame::Kind::kGone,
        .bytes = strf("rank {} has gone, and the others need it for {}", link.rank, subject)});
}

void Tree::fail(const Frame& loss) {
  tell_children(loss);
  if (parent_) parent_->send(loss);
  on_loss_(loss_.emplace(loss.bytes, loss.kind == Frame::Kind::kSilent));
  throw LostRank(*loss_);
}

std::string Tree::broadcast(const std::string& bytes) {
  return exchange(
      "a restore or a save", Wait::kForDisks, [](std::string_view) {},
      [&] { return rank_ == 0 ? bytes : ""; });
}

/// The parts in the order of the ranks, encoded. Other ranks than 0 get none unless `is_for_all`.
std::string Tree::collect_all(const std::string& bytes, bool is_for_all) {
  std::string all = wire::encode(std::vector<std::string>());
  std::string sum = wire::encode(Part{rank_, bytes});
  const std::string answer = exchange(
      "a restore or a save", Wait::kForDisks, [&](std::string_view part) { sum += part; },
      [&] {
        if (rank_ != 0) return sum;
        std::vector<std::string> parts(static_cast<std::size_t>(size_));
        for (wire::Reader reader(sum); !reader.at_end();) {
          Part part;
          reader.read(part);
          parts.at(static_cast<std::size_t>(part.rank)) = std::move(part.bytes);
        }
        all = wire::encode(parts);
        return is_for_all ? all : "";
      });
  return is_for_all ? answer : all;
}

std::vector<std::string> Tree::gather(const std::string& bytes) {
  return wire::decode<std::vector<std::string>>(collect_all(bytes, /*is_for_all=*/false));
}

std::vector<std::string> Tree::all_gather(const std::string& bytes) {
  return wire::decode<std::vector<std::string>>(collect_all(bytes, /*is_for_all=*/true));
}

void Tree::forget() {
  parent_.reset();
  children_.clear();
}

}  // namespace dtrain::runtime
