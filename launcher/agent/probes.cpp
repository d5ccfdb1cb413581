#include "launcher/agent/probes.h"

#include <algorithm>
#include <csignal>

#include <nlohmann/json.hpp>

#include "dtrain/overloaded.h"
#include "dtrain/text.h"
#include "launcher/process/process_tree.h"

namespace dtrain::launch {
namespace {

constexpr std::size_t kMostStackBytes = 1 << 20;

std::optional<std::size_t> size_of(const fs::path& file) {
  std::error_code missing;
  const std::size_t size = fs::file_size(file, missing);
  return missing ? std::nullopt : std::optional(size);
}

std::string read_from(const fs::path& file, std::size_t start) {
  const std::string all = try_read_file(file, start + kMostStackBytes).value_or("");
  return all.substr(std::min(start, all.size()));
}

bool is_running(int pid) {
  const auto status = status_of(pid);
  return status && !contains("TtZ", {&status->state, 1});
}

}  // namespace

void Probes::on_message(int client, int pid, const probe::Message& message) {
  std::visit(Overloaded{[&](probe::Started) {
                          pythons_[client] = {pid};
                          was_present_ = true;
                          // The script that ran the earlier Python has got over its error.
                          if (!pythons_.contains(ended_client_)) ending_.reset();
                        },
                        [&](probe::Listening) { pythons_.at(client).is_listening = true; },
                        [&](const probe::Inspected& answer) {
                          if (question_ && question_->client == client) question_->answer = answer;
                        },
                        [&](const probe::Ending& ending) {
                          ending_ = ending;
                          ended_client_ = client;
                        },
                        [&](probe::Pace pace) { data_wait_ = pace.data_wait; }, [](const auto&) {}},
             message);
}

std::optional<int> Probes::on_gone(int client) {
  const auto gone = pythons_.extract(client);
  return gone ? std::optional(gone.mapped().pid) : std::nullopt;
}

std::map<int, Probes::Python>::const_iterator Probes::asked() const {
  return std::ranges::max_element(pythons_, {}, [](const auto& python) {
    return std::pair(python.second.is_listening, python.first);
  });
}

bool Probes::ask(Depth depth) {
  question_.reset();
  const bool wants_stacks = depth == Depth::kStacks;
  if (pid() == 0 || !is_running(pid())) return false;
  const auto& [client, python] = *asked();
  if (!wants_stacks && !python.is_listening) return false;
  question_ = {client};
  if (wants_stacks) {
    question_->stacks_start = size_of(stacks_file_);
    question_->workers = ask_loader_workers(python.pid);
  }
  if (python.is_listening) {
    send_(client, {{"type", "inspect"}, {"stacks", wants_stacks}});
  } else {
    force_stacks();
  }
  return true;
}

// Each worker writes its stack to a file in memory, whose name ends in the worker's number.
std::vector<Probes::Worker> Probes::ask_loader_workers(int pid) {
  constexpr std::string_view kPrefix = "/memfd:dtrain-loader-";
  std::vector<Worker> workers;
  for (const pid_t child : with_descendants({pid})) {
    if (!is_loader_worker(child)) continue;
    for (const fs::path& file : list_directory(strf("/proc/{}/fd", child))) {
      std::error_code gone;
      const std::string name = fs::read_symlink(file, gone);
      if (!name.starts_with(kPrefix)) continue;
      workers.push_back({name.substr(kPrefix.size(), name.find(' ') - kPrefix.size()), child, file,
                         size_of(file).value_or(0)});
      ::kill(child, SIGURG);
    }
  }
  return workers;
}

void Probes::force_stacks() {
  if (!question_ || question_->answer || !pythons_.contains(question_->client)) return;
  if (!std::exchange(question_->is_signalled, true))
    ::kill(pythons_.at(question_->client).pid, SIGURG);
}

bool Probes::has_answered() const {
  if (!question_ || !pythons_.contains(question_->client)) return true;
  const auto has_written = [](const Worker& worker) {
    return size_of(worker.file) != worker.start;
  };
  return (question_->answer || (question_->is_signalled && !stacks().empty())) &&
         std::ranges::all_of(question_->workers, has_written);
}

std::string Probes::stacks() const {
  return question_ && question_->stacks_start ? read_from(stacks_file_, *question_->stacks_start)
                                              : "";
}

std::size_t Probes::stack_bytes() const {
  if (!question_) return 0;
  std::size_t bytes = stacks().size();
  for (const Worker& worker : question_->workers) bytes += size_of(worker.file).value_or(0);
  return bytes;
}

void Probes::take_answers(RankProgress& progress) {
  if (!question_) return;
  progress.stacks = stacks();
  if (question_->answer) progress.collectives = std::move(question_->answer->collectives);
  if (question_->answer) progress.exception = std::move(question_->answer->exception);
  for (const auto& [id, pid, file, start] : question_->workers)
    progress.loader_workers.push_back({id, pid, read_from(file, start)});
  question_.reset();
}

}  // namespace dtrain::launch
