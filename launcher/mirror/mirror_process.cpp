#include "launcher/mirror/mirror_process.h"

#include <nlohmann/json.hpp>

#include "dtrain/error.h"
#include "dtrain/text.h"
#include "launcher/observe/secrets.h"
#include "launcher/plan/tracking.h"

namespace dtrain::launch {
namespace {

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
  Json answer;
  const MirrorPython python(
      io, machine, machine.environment, {"fetch", url, folder, wanted},
      [&](const Json& message) { answer = message; }, [] {});
  io.run();
  if (answer.contains("path")) return answer["path"].get<std::string>();
  throw InputError(
      strf("cannot read the mirror {}: {}", in_quotes(url),
           without_credentials(
               answer.contains("text") ? answer["text"] : "Python has ended without a word",
               machine.environment)));
}

MirrorProcess::MirrorProcess(asio::io_context& io, const Job& job, bool is_under_way,
                             Callbacks callbacks)
    : job_(job), callbacks_(std::move(callbacks)), io_(io), alarm_(io) {
  const char* const mode = job.options().resume ? "resume" : "begin";
  alarm_.set(Time(), [this, mode, is_under_way] { start(is_under_way ? "go_on" : mode); });
}

void MirrorProcess::start(const std::string& mode) {
  try {
    python_.emplace(
        io_, job_.machine, tracker_environment(job_),
        std::vector<std::string>{"serve", job_.options().mirror, job_.paths.run_dir, mode},
        std::bind_front(&MirrorProcess::on_message, this), [this] { on_gone(); });
  } catch (const std::runtime_error& error) {
    return end(strf("cannot start Python for it: {}", error.what()));
  }
  if (saved_) finish(*saved_);
}

void MirrorProcess::on_message(const Json& message) {
  const std::string type = message.at("type");
  if (type == "carry") ask(message);
  if (type == "say") callbacks_.say(masked(message.at("text")));
  if (type == "arrived")
    callbacks_.say(strf("step {} is in the mirror", message.at("step").get<std::int64_t>()));
  if (type == "trouble") {
    callbacks_.say(strf("warning: cannot write to the mirror {}: {}; dtrain keeps trying",
                        in_quotes(job_.options().mirror), masked(message.at("text"))));
  }
  if (type == "ready" && !std::exchange(is_ready_, true))
    callbacks_.on_ready(message.at("restored"));
  if (type == "failed") end(message.at("text"));
  if (type == "done") end("");
}

// The kernel may have killed it for memory.
void MirrorProcess::on_gone() {
  constexpr int kMostRestarts = 5;
  if (!is_ready_ || ++restarts_ > kMostRestarts) return end("its Python has ended without a word");
  start("go_on");
}

void MirrorProcess::finish(const Steps& saved) {
  saved_ = saved;
  if (python_) python_->send({{"saved", saved}});
}

void MirrorProcess::place(int first_rank, std::optional<NodeId> node) {
  carriers_.erase(carriers_.lower_bound(first_rank), carriers_.end());
  carriers_[first_rank] = node;
}

void MirrorProcess::ask(const Json& message) {
  const CarryFile order{message.at("key"), message.at("file")};
  const auto node = std::prev(carriers_.upper_bound(message.at("rank")))->second;
  if (!node) return on_carried({order.key, false});
  callbacks_.ask(asked_[order.key] = *node, order);
}

void MirrorProcess::on_carried(const FileCarried& carried) {
  asked_.erase(carried.key);
  if (python_) python_->send({{"key", carried.key}, {"has_arrived", carried.has_arrived}});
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
