#include "runtime/storage/in_process.h"

#include <unistd.h>

#include <condition_variable>
#include <deque>
#include <mutex>

#include "dtrain/text.h"
#include "runtime/storage/store.h"

namespace dtrain::runtime {
namespace {

std::mutex lost_mutex;
std::set<fs::path> lost_folders;
pid_t loser = 0;

// Failing at once would cost the program what it does after its loop, such as exporting the model.
void note_last_save(const fs::path& folder, bool is_saved) {
  const std::scoped_lock lock(lost_mutex);
  if (is_saved) return void(lost_folders.erase(folder));
  lost_folders.insert(folder);
  if (std::exchange(loser, ::getpid()) != 0) return;
  // glibc lets a handler call exit again. The remaining handlers then run, and the new status
  // holds.
  ::on_exit(
      [](int status, void*) {
        if (const int now = status_after_saves(status); now != status) std::exit(now);
      },
      nullptr);
}

class InProcessChannel final : public Channel {
 public:
  explicit InProcessChannel(std::function<void(const std::string&)> warn)
      : warn_(std::move(warn)),
        mover_(make_mover([this](std::function<void()> action) {
          const std::scoped_lock lock(mutex_);
          posted_.push_back(std::move(action));
          has_posted_.notify_one();
        })),
        store_(*mover_, {[this](int, const channel::Reply& reply) { replies_.push_back(reply); },
                         [this](const SnapshotReport& report) {
                           std::visit([this](const auto& one) { handle(one); }, report);
                         }}) {}

  void send(const channel::Request& request) override {
    if (const auto* const open = std::get_if<channel::Open>(&request)) folder_ = open->home.folder;
    store_.on_request(0, request);
  }

  std::optional<channel::Reply> receive(bool waits) override {
    std::unique_lock lock(mutex_);
    if (waits && replies_.empty()) has_posted_.wait(lock, [this] { return !posted_.empty(); });
    const std::vector<std::function<void()>> actions = std::exchange(posted_, {});
    lock.unlock();
    for (const auto& action : actions) action();
    if (replies_.empty()) return std::nullopt;
    channel::Reply reply = std::move(replies_.front());
    replies_.pop_front();
    return reply;
  }

 private:
  // The ranks have agreed among themselves that all of them have this snapshot.
  void handle(const auto& ready_or_wanted) {
    store_.execute(CommitSnapshot{ready_or_wanted.id});
    store_.execute(SaveSnapshot{ready_or_wanted.id, ++last_ticket_});
  }

  void handle(const SaveEnded& ended) {
    const std::string& warning = ended.warning;
    note_last_save(folder_, ended.is_saved);
    // Another try gets the same answer, but for the random name of its files.
    const std::string subject = warning.substr(0, warning.find(':'));
    if (std::exchange(last_subject_, subject) != subject && !warning.empty()) warn_(warning);
  }

  std::function<void(const std::string&)> warn_;
  fs::path folder_;
  std::int64_t last_ticket_ = 0;
  std::string last_subject_;
  std::deque<channel::Reply> replies_;
  std::mutex mutex_;
  std::condition_variable has_posted_;
  std::vector<std::function<void()>> posted_;
  std::unique_ptr<Mover> mover_;
  SnapshotStore store_;
};

}  // namespace

std::unique_ptr<Channel> make_in_process_channel(std::function<void(const std::string&)> warn) {
  return std::make_unique<InProcessChannel>(std::move(warn));
}

int status_after_saves(int status) {
  const std::scoped_lock lock(lost_mutex);
  if (status != 0 || lost_folders.empty() || loser != ::getpid()) return status;
  std::ignore =
      write_all(STDERR_FILENO,
                strf("dtrain: the job failed: its last checkpoint could not be written to {}\n",
                     in_quotes(shown_path(*lost_folders.begin()))));
  return EXIT_FAILURE;
}

}  // namespace dtrain::runtime
