#include "launcher/output/sink.h"

#include <condition_variable>
#include <csignal>
#include <mutex>

#include <boost/asio/post.hpp>

#include "dtrain/files.h"

namespace dtrain::launch {

/// Outlives the Sink if the writer is still blocked when the launcher gives up on it.
struct Sink::Shared {
  int fd = -1;
  std::function<void()> post_progress;
  std::mutex mutex;
  std::condition_variable wake;
  std::string queue;
  Status status;
  bool progress_is_posted = false;
  bool closed = false;

  void write_until_closed() {
    sigset_t all;
    ::sigfillset(&all);
    ::sigdelset(&all, SIGTTOU);  // a background job still stops if the terminal says so
    ::pthread_sigmask(SIG_SETMASK, &all, nullptr);

    std::unique_lock lock(mutex);
    while (true) {
      wake.wait(lock, [this] { return closed || !queue.empty(); });
      if (closed) return;
      const std::string batch = std::exchange(queue, {});
      for (std::string_view rest = batch; !rest.empty() && !closed;) rest = write_some(rest, lock);
    }
  }

  // In pieces, so that a slow reader is seen to make progress.
  std::string_view write_some(std::string_view bytes, std::unique_lock<std::mutex>& lock) {
    const std::string_view piece = bytes.substr(0, 32768);
    lock.unlock();
    const std::error_code error = write_all(fd, piece);
    lock.lock();
    status.backlog -= piece.size();
    if (error) {
      status.error = error;
      status.lost += piece.size();
    }
    if (!closed && !std::exchange(progress_is_posted, true)) post_progress();
    return bytes.substr(piece.size());
  }
};

Sink::Sink(asio::io_context& io, int fd, std::function<void()> on_progress)
    : shared_(std::make_shared<Shared>()) {
  shared_->fd = fd;
  const auto notify = lifetime_.guard([this, on_progress = std::move(on_progress)] {
    {
      const std::scoped_lock lock(shared_->mutex);
      shared_->progress_is_posted = false;
    }
    on_progress();
  });
  shared_->post_progress = [&io, notify] { asio::post(io, notify); };
}

Sink::~Sink() {
  std::unique_lock lock(shared_->mutex);
  shared_->closed = true;
  const bool may_be_blocked = shared_->status.backlog > 0;
  lock.unlock();
  shared_->wake.notify_one();
  if (!writer_.joinable()) return;
  if (may_be_blocked) {
    writer_.detach();
  } else {
    writer_.join();
  }
}

void Sink::write(std::string_view bytes) {
  if (bytes.empty()) return;
  {
    const std::scoped_lock lock(shared_->mutex);
    shared_->queue += bytes;
    shared_->status.backlog += bytes.size();
  }
  shared_->wake.notify_one();
  if (!writer_.joinable())
    writer_ = std::thread([shared = shared_] { shared->write_until_closed(); });
}

Sink::Status Sink::status() const {
  const std::scoped_lock lock(shared_->mutex);
  return shared_->status;
}

}  // namespace dtrain::launch
