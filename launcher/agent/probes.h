#pragma once

#include <functional>
#include <map>
#include <optional>
#include <vector>

#include "dtrain/json.h"
#include "launcher/agent/probe_messages.h"

namespace dtrain::launch {

/// The agent's side of one rank's probes. A shell script may run several Pythons, and the one that
/// is asked is the latest to have made a process group, or else the latest of all.
class Probes {
 public:
  using Send = std::function<void(int client, const Json&)>;

  Probes(fs::path stacks_file, Send send)
      : stacks_file_(std::move(stacks_file)), send_(std::move(send)) {}

  void on_message(int client, int pid, const probe::Message& message);
  /// Returns the process, if the client was one of these probes.
  std::optional<int> on_gone(int client);

  bool was_present() const { return was_present_; }
  /// 0 if no probe is there now.
  int pid() const { return asked() == pythons_.end() ? 0 : asked()->second.pid; }
  const std::optional<probe::Ending>& ending() const { return ending_; }
  bool has_ended(int client) const { return ending_ && client == ended_client_; }

  std::optional<double> data_wait() const { return data_wait_; }

  /// Returns whether an answer may come. A process that is stopped gives none.
  bool ask(Depth depth);
  void force_stacks();
  bool has_answered() const;
  std::size_t stack_bytes() const;

  /// Adds what has been answered, and forgets the question.
  void take_answers(RankProgress& progress);

 private:
  struct Python {
    int pid = 0;
    bool is_listening = false;
  };

  struct Worker {
    std::string id;
    int pid = 0;
    fs::path file;
    std::size_t start = 0;
  };

  struct Question {
    int client = 0;
    std::optional<std::size_t> stacks_start;
    std::vector<Worker> workers;
    bool is_signalled = false;
    std::optional<probe::Inspected> answer;
  };

  std::map<int, Python>::const_iterator asked() const;
  static std::vector<Worker> ask_loader_workers(int pid);
  std::string stacks() const;

  fs::path stacks_file_;
  Send send_;
  std::map<int, Python> pythons_;  // by client, and so oldest first
  bool was_present_ = false;
  std::optional<probe::Ending> ending_;
  int ended_client_ = 0;
  std::optional<Question> question_;
  std::optional<double> data_wait_;
};

}  // namespace dtrain::launch
