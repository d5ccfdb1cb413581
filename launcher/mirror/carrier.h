#pragma once
#include "launcher/mirror/mirror_process.h"

namespace dtrain::launch {

/// Uploads this node's files of a checkpoint for the mirror's owner, so that they need not all go
/// through one machine's link. The owner uploads whatever this fails to.
class Carrier {
 public:
  /// `job` must outlive it.
  Carrier(asio::io_context& io, const Job& job) : io_(io), job_(job) {}
  ~Carrier();
  Carrier(const Carrier&) = delete;
  Carrier& operator=(const Carrier&) = delete;

  void execute(const CarryFile& order, std::function<void(const FileCarried&)> report);

 private:
  void give_up();

  asio::io_context& io_;
  const Job& job_;
  std::optional<MirrorPython> python_;
  std::map<std::string, std::function<void(const FileCarried&)>> under_way_;  // by key
  bool has_failed_ = false;
};

}  // namespace dtrain::launch
