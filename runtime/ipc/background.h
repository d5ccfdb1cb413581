#pragma once

#include <functional>
#include <memory>
#include <mutex>
#include <thread>
#include <utility>

namespace dtrain::runtime {

/// Runs work that may block on threads of its own, and brings each result back to its owner's.
/// Nothing waits for those threads, since a disk that hangs must not keep the launcher alive.
class Background {
 public:
  /// Has the owner's thread run a function. Other threads call it, until this object is gone.
  using Post = std::function<void(std::function<void()>)>;

  explicit Background(Post post) : mailbox_(std::make_shared<Mailbox>()) {
    mailbox_->post = std::move(post);
  }
  ~Background() {
    const std::scoped_lock lock(mailbox_->mutex);
    mailbox_->post = nullptr;
  }
  Background(const Background&) = delete;
  Background& operator=(const Background&) = delete;

  /// `work` must own all that it uses. `then` is given its result on the owner's thread. Throws
  /// std::system_error if no thread can be started.
  template <class Work, class Then>
  void run(Work work, Then then) const {
    std::thread([mailbox = mailbox_, work = std::move(work), then = std::move(then)]() mutable {
      const auto result = work();
      const std::scoped_lock lock(mailbox->mutex);
      if (mailbox->post) mailbox->post([then, result] { then(result); });
    }).detach();
  }

 private:
  struct Mailbox {
    std::mutex mutex;
    Post post;
  };

  std::shared_ptr<Mailbox> mailbox_;
};

}  // namespace dtrain::runtime
