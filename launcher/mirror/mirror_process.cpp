#include "launcher/mirror/mirror_process.h"

#include "dtrain/error.h"
#include "dtrain/overloaded.h"
#include "dtrain/text.h"
#include "launcher/observe/secrets.h"
#include "launcher/plan/tracking.h"

namespace dtrain::launch {
namespace {

// What launcher/python/_dtrain/mirror/process.py says.
struct Note {
  std::string text;
};
struct Trouble {
  std::string text;
};
struct Failed {
  std::string text;
};
struct Ready {
  MirrorProcess::Steps restored;
};
struct Carry {
  int rank = 0;
  CarryFile order;
};
struct Arrived {
  std::int64_t step = 0;
};
struct Fetched {
  std::string path;
};
struct Done {};

std::string without_credentials(const std::string& text, const Environment& environment) {
  std::vector<std::string> secrets;
  add_secrets(environment, Variables::kInherited, secrets);
  return printable(masked_message(text, secrets));
}

}  // namespace

void check_mirror_url(const std::string& url) {
  if (!is_url(url) || !contains(url, "://")) {
    throw InputError(
        strf("the mirror {} is no URL; give one such as s3://bucket/run or file:///mnt/run",
             in_quotes(url)));
  }
  const std::string_view rest = std::string_view(url).substr(url.find("://") + 3);
  const std::string_view host = rest.substr(0, rest.find('/'));
  if ((contains(host, "@") && host.find(':') < host.find('@')) || contains(rest, "?")) {
    throw InputError(
        "the mirror's URL has a password or a query, which would be stored with the run; give "
        "credentials in the store's own variables or files");
  }
}

fs::path fetch_from_mirror(const std::string& url, const fs::path& folder,
                           const std::string& wanted) {
  check_mirror_url(url);
  const Machine machine = Machine::detect();
  asio::io_context io;
  std::variant<Failed, Fetched> answer = Failed{"Python has ended without a word"};
  const MirrorPython python(
      io, machine, machine.environment, {"fetch", url, folder, wanted},
      lines_of<std::variant<Failed, Fetched>>([&](const auto& message) { answer = message; }),
      [] {});
  io.run();
  if (const auto* const fetched = std::get_if<Fetched>(&answer)) return fetched->path;
  throw InputError(strf("cannot read the mirror {}: {}", in_quotes(url),
                        without_credentials(std::get<Failed>(answer).text, machine.environment)));
}

MirrorProcess::MirrorProcess(asio::io_context& io, const Job& job, bool is_under_way,
                             Callbacks callbacks)
    : job_(job), callbacks_(std::move(callbacks)), io_(io), alarm_(io) {
  const char* const mode = job.options().resume ? "resume" : "begin";
  alarm_.set(Time(), [this, mode, is_under_way] { start(is_under_way ? "go_on" : mode); });
}

void MirrorProcess::start(const std::string& mode) {
  const std::string& url = job_.options().mirror;
  const Overloaded handle{
      [this](const Note& note) { callbacks_.say(masked(note.text)); },
      [this, &url](const Trouble& trouble) {
        callbacks_.say(strf("warning: cannot write to the mirror {}: {}; dtrain keeps trying",
                            in_quotes(url), masked(trouble.text)));
      },
      [this](const Failed& failed) { end(failed.text); },
      [this](const Ready& ready) {
        if (!std::exchange(is_ready_, true)) callbacks_.on_ready(ready.restored);
      },
      [this](const Carry& carry) { ask(carry.rank, carry.order); },
      [this](Arrived arrived) { callbacks_.say(strf("step {} is in the mirror", arrived.step)); },
      [this](Done) { end(""); }};
  try {
    python_.emplace(io_, job_.machine, tracker_environment(job_),
                    std::vector<std::string>{"serve", url, job_.paths.run_dir, mode},
                    lines_of<std::variant<Note, Trouble, Failed, Ready, Carry, Arrived, Done>>(
                        [handle](const auto& message) { std::visit(handle, message); }),
                    [this] { on_gone(); });
  } catch (const std::runtime_error& error) {
    return end(strf("cannot start Python for it: {}", error.what()));
  }
  if (saved_) finish(*saved_);
}

// The kernel may have killed it for memory.
void MirrorProcess::on_gone() {
  constexpr int kMostRestarts = 5;
  if (!is_ready_ || ++restarts_ > kMostRestarts) return end("its Python has ended without a word");
  start("go_on");
}

void MirrorProcess::finish(const Steps& saved) {
  saved_ = saved;
  if (python_) python_->socket().send_line({{"saved", saved}});
}

void MirrorProcess::place(int first_rank, std::optional<NodeId> node) {
  carriers_.erase(carriers_.lower_bound(first_rank), carriers_.end());
  carriers_[first_rank] = node;
}

void MirrorProcess::ask(int rank, const CarryFile& order) {
  const auto node = std::prev(carriers_.upper_bound(rank))->second;
  if (!node) return on_carried({order.key, false});
  callbacks_.ask(asked_[order.key] = *node, order);
}

void MirrorProcess::on_carried(const FileCarried& carried) {
  asked_.erase(carried.key);
  if (python_) python_->socket().send_line(json_of(carried));
}

void MirrorProcess::on_node_lost(NodeId node) {
  for (auto& carrier : carriers_) {
    if (carrier.second == node) carrier.second.reset();
  }
  for (const auto& [key, carrier] : std::map(asked_)) {
    if (carrier == node) on_carried({key, false});
  }
}

void MirrorProcess::end(const std::string& problem) {
  python_.reset();
  callbacks_.on_ended(problem.empty() ? ""
                                      : strf("the mirror {}: {}", in_quotes(job_.options().mirror),
                                             masked(problem)));
}

std::string MirrorProcess::masked(const std::string& text) const {
  return without_credentials(text, tracker_environment(job_));
}

}  // namespace dtrain::launch
