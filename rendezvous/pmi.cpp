#include "rendezvous/pmi.h"

#include <algorithm>
#include <numeric>
#include <optional>
#include <utility>

#include "dtrain/random_id.h"
#include "dtrain/text.h"
#include "rendezvous/store_protocol.h"

namespace dtrain::store {
namespace {

using Table = std::map<std::string, std::string>;

Table words_in(std::string_view line) {
  Table words;
  for (const std::string& word : split(trim(line), ' ')) {
    const std::size_t equals = word.find('=');
    if (equals != std::string::npos) words.emplace(word.substr(0, equals), word.substr(equals + 1));
  }
  return words;
}

/// Which ranks share a node, as runs of (first node, nodes, ranks on each).
std::string process_mapping(const std::vector<int>& ranks_by_node) {
  std::string text = "(vector";
  for (auto first = ranks_by_node.begin(); first != ranks_by_node.end();) {
    const auto end =
        std::find_if(first, ranks_by_node.end(), [&](int ranks) { return ranks != *first; });
    text += strf(",({},{},{})", first - ranks_by_node.begin(), end - first, *first);
    first = end;
  }
  return text + ")";
}

constexpr std::string_view kSuccess = "rc=0 msg=success";

/// Returns the outcome, as the words of a reply.
std::string put_into(Table& table, const std::string& key, const std::string& value) {
  if (key.empty() || key.size() > kMaxPmiKeyBytes) return "rc=-1 msg=bad_key_length";
  if (value.size() > kMaxPmiValueBytes) return "rc=-1 msg=value_too_long";
  if (table.size() >= kMaxPmiKeys && !table.contains(key)) return "rc=-1 msg=too_many_keys";
  table[key] = value;
  return std::string(kSuccess);
}

std::string get_from(const Table& table, const std::string& key, std::string_view word) {
  const auto found = table.find(key);
  return found == table.end() ? "rc=-1 msg=not_found"
                              : strf("{} {}={}", kSuccess, word, found->second);
}

}  // namespace

class PmiState::Client final : public Session {
 public:
  Client(PmiState& state, ClientId id) : state_(state), id_(id) {}
  ~Client() override { leave(); }
  Client(const Client&) = delete;
  Client& operator=(const Client&) = delete;

  void receive(std::string_view& input) override {
    const std::size_t end = input.find('\n');
    const std::string_view part = input.substr(0, end);
    if (line_.size() + part.size() > kMaxPmiLineBytes)
      throw ProtocolError(strf("a line of PMI is over {} bytes long", kMaxPmiLineBytes));
    line_ += part;
    input.remove_prefix(end == std::string_view::npos ? input.size() : end + 1);
    if (end != std::string_view::npos) handle(words_in(std::exchange(line_, "")));
  }

  Stage stage() const override {
    if (is_over_) return Stage::kOver;
    if (!line_.empty()) return Stage::kInsideRequest;
    return rank_ ? Stage::kIdle : Stage::kGreeting;
  }

 private:
  void handle(Table request) {
    const std::string& command = request["cmd"];
    if (!rank_) return greet(request);
    if (command == "barrier_in") return state_.enter_barrier(*rank_);
    if (command == "abort")
      return state_.on_abort_(*rank_, to_integer(request["exitcode"]).value_or(1));
    if (command == "finalize") {
      is_over_ = state_.ranks_.at(*rank_).is_final = true;
      leave();
    }
    state_.send_(id_, strf("cmd={}\n", reply_to(request)));
  }

  void greet(Table& request) {
    if (request["cmd"] != "initack")
      throw ProtocolError("not a TCPStore client, and a client of PMI-1 would begin with initack");
    const std::int64_t rank = to_integer(request["pmiid"]).value_or(-1);
    if (rank < 0 || rank >= state_.size_) {
      throw ProtocolError(strf("PMI_ID is {}, but the job has {}", in_quotes(request["pmiid"]),
                               count_of(state_.size_, "rank")));
    }
    state_.join(static_cast<int>(rank), id_);
    rank_ = static_cast<int>(rank);
    state_.send_(id_, strf("cmd=initack\ncmd=set size={}\ncmd=set rank={}\ncmd=set debug=0\n",
                           state_.size_, rank));
  }

  std::string reply_to(Table& request) {
    const std::string& command = request["cmd"];
    if (command == "init") {
      return strf("response_to_init pmi_version=1 pmi_subversion=1 rc={}",
                  request["pmi_version"] == "1" ? 0 : -1);
    }
    if (command == "get_maxes") {
      return strf("maxes kvsname_max=256 keylen_max={} vallen_max={}", kMaxPmiKeyBytes,
                  kMaxPmiValueBytes);
    }
    if (command == "get_appnum") return "appnum appnum=0";
    if (command == "get_my_kvsname") return "my_kvsname kvsname=" + state_.name_;
    if (command == "get_universe_size") return strf("universe_size size={}", state_.size_);
    if (command == "finalize") return "finalize_ack";
    if (command == "put")
      return "put_result " + put_into(state_.values_, request["key"], request["value"]);
    if (command == "get") return "get_result " + get_from(state_.values_, request["key"], "value");
    if (command == "publish_name")
      return "publish_result " + put_into(state_.services_, request["service"], request["port"]);
    if (command == "lookup_name")
      return "lookup_result " + get_from(state_.services_, request["service"], "port");
    if (command == "unpublish_name") {
      return strf("unpublish_result {}", state_.services_.erase(request["service"]) > 0
                                             ? kSuccess
                                             : "rc=-1 msg=not_found");
    }
    throw ProtocolError(request["mcmd"] == "spawn"
                            ? "MPI_Comm_spawn is not served; start all ranks with dtrain launch"
                            : strf("PMI-1 has no command {}", in_quotes(command)));
  }

  void leave() {
    if (!rank_ || state_.ranks_.at(*rank_).client != id_) return;
    state_.ranks_.at(*rank_).is_connected = false;
    state_.in_barrier_.erase(*rank_);
  }

  PmiState& state_;
  ClientId id_;
  std::optional<int> rank_;
  std::string line_;
  bool is_over_ = false;
};

PmiState::PmiState(const std::vector<int>& ranks_by_node, Send send, OnAbort on_abort)
    : send_(std::move(send)),
      on_abort_(std::move(on_abort)),
      name_("dtrain_" + random_id()),
      size_(std::reduce(ranks_by_node.begin(), ranks_by_node.end())) {
  // If this is too long to be put, MPICH compares the ranks' host names instead.
  put_into(values_, "PMI_process_mapping", process_mapping(ranks_by_node));
}

std::unique_ptr<Session> PmiState::open(ClientId client) {
  return std::make_unique<Client>(*this, client);
}

// A shell script may run one MPI program after another, so a rank can come again once it has left.
void PmiState::join(int rank, ClientId client) {
  if (ranks_.contains(rank) && ranks_.at(rank).is_connected) {
    throw ProtocolError(
        strf("a second process of rank {} has called MPI_Init; a process that the rank starts must "
             "not, unless PMI_PORT is unset for it",
             rank));
  }
  ranks_[rank] = {client};
}

void PmiState::enter_barrier(int rank) {
  in_barrier_[rank] = ranks_.at(rank).client;
  if (std::ssize(in_barrier_) < size_) return;
  for (const auto& waiting : std::exchange(in_barrier_, {}))
    send_(waiting.second, "cmd=barrier_out\n");
}

}  // namespace dtrain::store
