#include "launcher/network/network_thread.h"

namespace dtrain::launch {

NetworkThread::~NetworkThread() {
  if (!io_) return;
  io_->stop();
  thread_.join();
}

asio::io_context& NetworkThread::io() {
  if (io_) return *io_;
  asio::io_context& io = io_.emplace(1);
  thread_ = std::thread([&io, keeps_running = asio::make_work_guard(io)] { io.run(); });
  return io;
}

void NetworkThread::run_and_wait(const std::function<void()>& work) {
  std::packaged_task<void()> task(work);
  std::future<void> done = task.get_future();
  asio::post(io(), [task = std::move(task)]() mutable { task(); });
  done.get();
}

}  // namespace dtrain::launch
