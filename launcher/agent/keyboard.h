#pragma once

#include <deque>
#include <functional>

#include "launcher/agent/channel_server.h"

namespace dtrain::launch {

/// Lends the launcher's standard input to the ranks that prompt, one at a time and in turn. A
/// request lasts as long as the connection that it came on.
class Keyboard {
 public:
  /// Whom standard input is lent to, besides the rank that always has it.
  enum class Borrowers {
    kNone,
    kDebuggers,  ///< It is a pipe or a file, whose lines input() would take from that rank.
    kAll,
  };

  /// `on_use` hears when the first rank begins to prompt, and when the last has finished.
  Keyboard(ChannelServer& channels, Borrowers borrowers, std::function<void(bool)> on_use)
      : channels_(channels), borrowers_(borrowers), on_use_(std::move(on_use)) {}

  void on_prompt(int client, int local_rank, const std::string& kind);
  void on_gone(int client);

  /// Whether the rank waits for a person.
  bool is_attended(int local_rank) const;

 private:
  void lend();

  ChannelServer& channels_;
  Borrowers borrowers_;
  std::function<void(bool)> on_use_;
  std::deque<int> queue_;        // of clients; the first has the keyboard
  std::map<int, int> attended_;  // local ranks, by client
};

}  // namespace dtrain::launch
