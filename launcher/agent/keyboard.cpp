#include "launcher/agent/keyboard.h"

#include <unistd.h>

#include <algorithm>

namespace dtrain::launch {

void Keyboard::on_prompt(int client, int local_rank, const std::string& kind) {
  if (kind != "input" || borrowers_ == Borrowers::kAll) attended_[client] = local_rank;
  if (kind == "remote" || borrowers_ == Borrowers::kNone || !attended_.contains(client))
    return channels_.send(client, {{"type", "keyboard"}});
  queue_.push_back(client);
  if (queue_.size() > 1) return;
  on_use_(true);
  lend();
}

void Keyboard::on_gone(int client) {
  attended_.erase(client);
  const bool had_it = !queue_.empty() && queue_.front() == client;
  std::erase(queue_, client);
  if (had_it) return queue_.empty() ? on_use_(false) : lend();
}

void Keyboard::lend() {
  channels_.send(queue_.front(), {{"type", "keyboard"}},
                 descriptors_of(UniqueFd(::dup(STDIN_FILENO))));
}

bool Keyboard::is_attended(int local_rank) const {
  return std::ranges::any_of(attended_, [&](const auto& one) { return one.second == local_rank; });
}

}  // namespace dtrain::launch
