#include "launcher/agent/standbys.h"

#include <unistd.h>

#include <algorithm>

#include "dtrain/text.h"
#include "launcher/plan/machine.h"
#include "launcher/process/process_tree.h"

namespace dtrain::launch {
namespace {

using namespace std::chrono_literals;

constexpr Duration kBetweenReviews = 250ms;
// A program without an optimizer is under way once it has imported nothing for this long.
constexpr Duration kQuiet = 1500ms;
// Standbys leave the job this share of the memory, at the least.
constexpr double kReserve = 0.15;

/// What a standby says after each batch of notes.
struct Reply {
  int pid = 0;
  std::string problem;
};

bool is_module_name(const std::string& text) {
  return !text.empty() && std::ranges::all_of(text, [](unsigned char c) {
    return std::isalnum(c) != 0 || c == '_' || c == '.';
  });
}

}  // namespace

/// A standby is sent batches of notes, and at last this.
struct Turn {
  std::optional<bool> reads_stdin;  // unless that stays as it is
  std::map<std::string, std::optional<std::string>> changed_variables;
};
using Order = std::variant<std::vector<std::string>, Turn>;

struct Standbys::Process {
  keeper::Start start;
  StreamEnds ends;
  bool reads_stdin = false;
  Turn turn;
  std::optional<MessageSocket> socket;
  std::size_t notes_sent = 0;
  bool is_working = false;
  std::optional<std::int64_t> bytes;  // once it has been ready
};

Standbys::Standbys(asio::io_context& io, Console& console, Callbacks callbacks)
    : io_(io), console_(console), callbacks_(std::move(callbacks)), alarm_(io) {}

Standbys::~Standbys() = default;

std::optional<StreamEnds> Standbys::promote(const PlannedRank& rank) {
  const keeper::Start& start = rank.start;
  const auto found = waiting_.find(start.local_rank);
  if (found == waiting_.end()) return std::nullopt;
  Process& process = *found->second;
  if (process.start.command != start.command || process.start.fork.cpus != start.fork.cpus) {
    drop(start.local_rank);
    return std::nullopt;
  }
  if (process.reads_stdin != rank.plan.reads_stdin)
    process.turn.reads_stdin = rank.plan.reads_stdin;
  auto& changed = process.turn.changed_variables;
  for (const auto& variable : process.start.environment) changed[variable.first];
  for (const auto& [name, value] : start.environment) {
    changed[name] = value;
    const auto before = process.start.environment.find(name);
    if (before != process.start.environment.end() && before->second == value) changed.erase(name);
  }
  return std::move(promoted_.insert(waiting_.extract(found)).position->second->ends);
}

void Standbys::on_started(int local_rank) {
  if (promoted_.contains(local_rank))
    promoted_.at(local_rank)->socket->send(Order(promoted_.at(local_rank)->turn));
}

void Standbys::stand_by(int ranks, const std::vector<std::string>& modules, std::int64_t bytes) {
  if (modules.empty() || !std::ranges::all_of(modules, is_module_name)) return;
  is_wanted_ = true;
  for (int local_rank = 0; local_rank < ranks; ++local_rank) {
    Imports& imports = imports_[local_rank];
    imports.bytes = bytes;
    imports.is_importing = false;
    for (const std::string& name : modules) {
      if (std::ranges::count(imports.modules, name) > 0) continue;
      imports.modules.push_back(name);
      imports.notes.push_back("=" + name);
    }
  }
  modules_told_ = imports_[0].modules.size();
  review();
}

void Standbys::expect_restart() {
  is_wanted_ = is_noting_;
  review();
}

void Standbys::begin_attempt(bool may_restart) {
  is_noting_ = true;
  is_wanted_ = may_restart;
  imports_.clear();
  modules_told_ = 0;
  promoted_.clear();
}

void Standbys::on_import(int local_rank, int pid, const probe::Import& import) {
  if (!is_noting_) return;
  Imports& imports = imports_[local_rank];
  imports.is_importing = !import.has_ended;
  imports.last_at = Clock::now();
  if (!import.note.empty()) {
    imports.notes.push_back(import.note);
    imports.bytes = anonymous_bytes(pid);
  }
  if (!import.module.empty()) imports.modules.push_back(import.module);
  if (!import.obstacle.empty() && is_wanted_)
    say_once("a restart will repeat some of the script's imports: " + printable(import.obstacle));
  if (!alarm_.is_set()) alarm_.set_in(kBetweenReviews, [this] { review(); });
}

void Standbys::review() {
  if (!is_wanted_) return;
  const Memory memory = read_memory();
  std::int64_t spare =
      memory.available - static_cast<std::int64_t>(kReserve * static_cast<double>(memory.total));
  for (const auto& [local_rank, imports] : imports_) {
    // One that is still importing has yet to take its memory.
    if (waiting_.contains(local_rank) && !waiting_.at(local_rank)->bytes) spare -= imports.bytes;
  }
  bool is_settled = true;
  for (const auto& [local_rank, imports] : imports_) {
    const bool has_stepped = callbacks_.has_stepped(local_rank);
    is_settled = is_settled && has_stepped;
    const bool is_under_way =
        has_stepped || (!imports.is_importing && Clock::now() >= imports.last_at + kQuiet);
    if (local_rank == 0 && is_under_way &&
        std::exchange(modules_told_, imports.modules.size()) != imports.modules.size())
      callbacks_.on_imports(imports.modules, imports.bytes);
    if (imports.is_given_up || !is_under_way) continue;
    if (!waiting_.contains(local_rank)) spare -= imports.bytes;
    if (spare < 0) {
      give_up(local_rank, "memory is short");
    } else {
      if (!waiting_.contains(local_rank)) start(local_rank);
      if (waiting_.contains(local_rank)) feed(local_rank);
    }
  }
  alarm_.set_in(is_settled ? 4 * kBetweenReviews : kBetweenReviews, [this] { review(); });
}

void Standbys::start(int local_rank) try {
  auto [plan, start] = callbacks_.plan_next(local_rank);
  auto process =
      std::make_unique<Process>(start, make_stream_ends(console_, plan), plan.reads_stdin);
  auto [ours, theirs] = make_socket_pair();
  // The last is there in case it becomes the rank that reads standard input.
  auto descriptors = descriptors_of(open_stdin(plan), duplicate(process->ends.out.write.get()),
                                    duplicate(process->ends.err.write.get()), std::move(theirs),
                                    duplicate(STDIN_FILENO));
  start.environment["DTRAIN_STANDBY_FD"] = "3";
  const auto is_waiting = [this, local_rank, it = process.get()] {
    return waiting_.contains(local_rank) && waiting_.at(local_rank).get() == it;
  };
  process->socket.emplace(io_, std::move(ours), frames_of<Reply>([=, this](const Reply& reply) {
                            if (is_waiting()) on_reply(local_rank, reply.pid, reply.problem);
                          }),
                          [=, this] {
                            if (!is_waiting()) return;
                            // One that was ready has been killed, perhaps by a signal to all of the
                            // job's processes.
                            if (waiting_.at(local_rank)->is_working)
                              return give_up(local_rank, "its imports ended it");
                            drop(local_rank);
                          });
  waiting_[local_rank] = std::move(process);
  callbacks_.tell_keeper(keeper::StartStandby{std::move(start)}, std::move(descriptors));
} catch (const std::system_error& error) {
  give_up(local_rank, error.what());
}

void Standbys::feed(int local_rank) {
  Process& process = *waiting_.at(local_rank);
  const std::vector<std::string>& notes = imports_.at(local_rank).notes;
  if (process.is_working || process.notes_sent == notes.size()) return;
  const auto sent = static_cast<std::ptrdiff_t>(std::exchange(process.notes_sent, notes.size()));
  process.socket->send(Order(std::vector(notes.begin() + sent, notes.end())));
  process.is_working = true;
}

void Standbys::on_reply(int local_rank, int pid, const std::string& problem) {
  if (!problem.empty()) return give_up(local_rank, printable(problem));
  Process& process = *waiting_.at(local_rank);
  process.is_working = false;
  process.bytes = anonymous_bytes(pid);
  if (process.notes_sent < imports_[local_rank].notes.size()) return;
  callbacks_.on_ready(local_rank, pid, *process.bytes);
}

void Standbys::drop(int local_rank) {
  if (waiting_.erase(local_rank) > 0) callbacks_.tell_keeper(keeper::DropStandby{local_rank}, {});
}

void Standbys::give_up(int local_rank, const std::string& reason) {
  imports_[local_rank].is_given_up = true;
  if (is_wanted_) say_once("no standby, so a restart will do its imports anew: " + reason);
  drop(local_rank);
}

void Standbys::say_once(const std::string& message) {
  if (said_.insert(message).second) console_.say(message);
}

std::optional<std::int64_t> Standbys::memory_of(int local_rank) const {
  const auto found = waiting_.find(local_rank);
  return found == waiting_.end() ? std::nullopt : found->second->bytes;
}

}  // namespace dtrain::launch
