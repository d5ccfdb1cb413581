#pragma once

#include <functional>

#include <boost/asio/posix/stream_descriptor.hpp>

#include "dtrain/json.h"
#include "launcher/agent/python_support.h"
#include "launcher/event_loop.h"

namespace dtrain::launch {

/// A Python that reads or writes a mirror through fsspec, and talks in lines of JSON. Its code is
/// in launcher/python/_dtrain/mirror/. It is killed with this object, which a callback may destroy.
class MirrorPython {
 public:
  /// Throws std::runtime_error.
  MirrorPython(asio::io_context& io, const Machine& machine, const Environment& environment,
               const std::vector<std::string>& arguments,
               std::function<void(const Json&)> on_message, std::function<void()> on_gone);
  ~MirrorPython();
  MirrorPython(const MirrorPython&) = delete;
  MirrorPython& operator=(const MirrorPython&) = delete;

  void send(const Json& message);

 private:
  void read();

  PythonSupport support_;
  asio::posix::stream_descriptor socket_;
  std::function<void(const Json&)> on_message_;
  std::function<void()> on_gone_;
  pid_t pid_ = 0;
  std::shared_ptr<std::string> unread_ = std::make_shared<std::string>();
  Lifetime lifetime_;
};

}  // namespace dtrain::launch
