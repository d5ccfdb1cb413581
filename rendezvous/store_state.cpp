#include "rendezvous/store_state.h"

#include <algorithm>
#include <cerrno>
#include <cstdlib>

#include "dtrain/text.h"

namespace dtrain::store {
namespace {

constexpr std::string_view kReady{"\0", 1};
constexpr std::string_view kNotReady{"\1", 1};
constexpr std::string_view kCancelled{"\1", 1};

// Key waiters all stand at this position, so they keep their order of arrival.
constexpr std::int64_t kInOrder = 0;

std::string integer_reply(std::int64_t value) {
  std::string reply;
  append_i64(reply, value);
  return reply;
}

std::string count_reply(std::size_t count) {
  return integer_reply(static_cast<std::int64_t>(count));
}

std::string string_reply(std::string_view value) {
  std::string reply;
  append_string(reply, value);
  return reply;
}

void check_reply_size(std::size_t bytes) {
  if (bytes > kMaxMessageBytes) {
    throw ProtocolError(strf("a reply of {} bytes, over the limit of {}", bytes, kMaxMessageBytes));
  }
}

// Reads a leading number as PyTorch does, so " 12ab" is 12.
std::int64_t read_counter(const std::string& key, const std::string& value) {
  char* end = nullptr;
  errno = 0;
  const std::int64_t count = std::strtoll(value.c_str(), &end, 10);
  if (end == value.c_str() || errno == ERANGE) {
    throw ProtocolError(strf("cannot add to {}, which holds no integer", in_quotes(key)));
  }
  return count;
}

class StoreSession final : public Session {
 public:
  StoreSession(State& state, ClientId id) : state_(state), id_(id) {}
  ~StoreSession() override { state_.disconnect(id_); }
  StoreSession(const StoreSession&) = delete;
  StoreSession& operator=(const StoreSession&) = delete;

  void receive(std::string_view& input) override {
    if (auto request = decoder_.next(input)) state_.handle(id_, std::move(*request));
  }

  Stage stage() const override {
    if (decoder_.inside_request()) return Stage::kInsideRequest;
    return decoder_.validated() ? Stage::kIdle : Stage::kGreeting;
  }

 private:
  State& state_;
  ClientId id_;
  Decoder decoder_;
};

}  // namespace

std::unique_ptr<Session> State::open(ClientId client) {
  return std::make_unique<StoreSession>(*this, client);
}

void State::handle(ClientId client, Request request) {
  const auto reply = [&](std::string_view bytes) { send_(client, bytes); };
  const auto& keys = request.keys;
  if ((request.op == Op::kWait || request.op == Op::kBarrier) && waits_.contains(client)) {
    throw ProtocolError("a second wait while one is pending");
  }
  switch (request.op) {
    case Op::kValidate:
      return;
    case Op::kPing: {
      std::string echo;
      append_u32(echo, static_cast<std::uint32_t>(request.number));
      return reply(echo);
    }
    case Op::kSet:
    case Op::kMultiSet:
      for (std::size_t i = 0; i < keys.size(); ++i) set(keys[i], std::move(request.values[i]));
      return;
    case Op::kAppend:
      values_[keys[0]] += request.values[0];
      return release_all(key_lines_, keys[0], kInOrder);
    case Op::kCompareSet:
      return reply(compare_set(request));
    case Op::kGet:
    case Op::kMultiGet:
      return reply(multi_get(request));
    case Op::kAdd:
      return reply(integer_reply(add(keys[0], request.number)));
    case Op::kDeleteKey:
      return reply(count_reply(values_.erase(keys[0])));
    case Op::kGetNumKeys:
      return reply(count_reply(values_.size()));
    case Op::kListKeys:
      return reply(list_keys());
    case Op::kCheck: {
      const bool ready =
          std::ranges::all_of(keys, [&](const auto& key) { return is_present(key); });
      return reply(ready ? kReady : kNotReady);
    }
    case Op::kWait:
      return wait(client, request);
    case Op::kBarrier:
      return barrier(client, keys[0], request.number);
    case Op::kCancelWait:
      disconnect(client);
      return reply(kCancelled);
    case Op::kQueuePush:
      queues_[keys[0]].push_back(std::move(request.values[0]));
      release_first(key_lines_, keys[0], kInOrder);
      return;
    case Op::kQueuePop:
      return reply(queue_pop(keys[0]));
    case Op::kQueueLen: {
      const auto queue = queues_.find(keys[0]);
      return reply(count_reply(queue == queues_.end() ? 0 : queue->second.size()));
    }
  }
}

void State::disconnect(ClientId client) {
  const auto wait = waits_.find(client);
  if (wait == waits_.end()) return;
  Lines& lines = *wait->second.lines;
  for (const auto& [key, place] : wait->second.places) {
    const auto line = lines.find(key);
    line->second.erase(place);
    if (line->second.empty()) lines.erase(line);
  }
  waits_.erase(wait);
}

bool State::is_present(const std::string& key) const {
  return values_.contains(key) || queues_.contains(key);
}

const std::string& State::value_of(const std::string& key) const {
  static const std::string kAbsent;
  const auto found = values_.find(key);
  return found == values_.end() ? kAbsent : found->second;
}

void State::set(const std::string& key, std::string value) {
  values_[key] = std::move(value);
  release_all(key_lines_, key, kInOrder);
}

std::string State::compare_set(Request& request) {
  const std::string& key = request.keys[0];
  const std::string& expected = request.values[0];
  if (value_of(key) == expected) set(key, std::move(request.values[1]));
  // An absent key that was expected to hold something answers with the expectation, as in PyTorch.
  return string_reply(values_.contains(key) ? value_of(key) : expected);
}

std::int64_t State::add(const std::string& key, std::int64_t increment) {
  const std::int64_t before = values_.contains(key) ? read_counter(key, value_of(key)) : 0;
  const auto sum = static_cast<std::int64_t>(static_cast<std::uint64_t>(before) +
                                             static_cast<std::uint64_t>(increment));
  set(key, std::to_string(sum));
  return sum;
}

std::string State::multi_get(const Request& request) const {
  // Naming one large value many times must not buy a huge reply with a small request.
  std::size_t bytes = 0;
  for (const auto& key : request.keys) bytes += sizeof(std::uint64_t) + value_of(key).size();
  check_reply_size(bytes);
  std::string reply;
  reply.reserve(bytes);
  for (const auto& key : request.keys) append_string(reply, value_of(key));
  return reply;
}

std::string State::queue_pop(const std::string& key) {
  const auto queue = queues_.find(key);
  if (queue == queues_.end()) return count_reply(0);
  std::string reply = count_reply(queue->second.size());
  append_string(reply, queue->second.front());
  queue->second.pop_front();
  if (queue->second.empty()) queues_.erase(queue);
  return reply;
}

std::string State::list_keys() const {
  std::string reply = count_reply(values_.size());
  for (const auto& entry : values_) append_string(reply, entry.first);
  return reply;
}

void State::wait(ClientId client, const Request& request) {
  for (const auto& key : request.keys) {
    if (!is_present(key)) enqueue(client, key_lines_, key, kInOrder);
  }
  if (!waits_.contains(client)) send_(client, kReady);
}

void State::barrier(ClientId client, const std::string& key, std::int64_t size) {
  const std::int64_t arrived = add(key, 1);
  enqueue(client, barrier_lines_, key, size);
  release_all(barrier_lines_, key, arrived);
}

void State::enqueue(ClientId client, Lines& lines, const std::string& key, std::int64_t position) {
  Wait& wait = waits_.try_emplace(client, Wait{&lines}).first->second;
  if (!wait.places.contains(key)) wait.places.emplace(key, lines[key].emplace(position, client));
}

bool State::release_first(Lines& lines, const std::string& key, std::int64_t up_to) {
  const auto line = lines.find(key);
  if (line == lines.end() || line->second.begin()->first > up_to) return false;
  const ClientId client = line->second.begin()->second;
  line->second.erase(line->second.begin());
  if (line->second.empty()) lines.erase(line);

  const auto wait = waits_.find(client);
  wait->second.places.erase(key);
  if (wait->second.places.empty()) {
    waits_.erase(wait);
    send_(client, kReady);
  }
  return true;
}

void State::release_all(Lines& lines, const std::string& key, std::int64_t up_to) {
  while (release_first(lines, key, up_to)) {
  }
}

}  // namespace dtrain::store
