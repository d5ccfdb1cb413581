#pragma once

#include "launcher/job/local_node.h"
#include "launcher/network/dialer.h"
#include "launcher/role/member.h"
#include "launcher/supervisor/admission.h"

namespace dtrain::launch {

/// A node's time under one coordinator elsewhere: joins it, and runs this node's ranks for it.
class Member {
 public:
  struct Options {
    DialOptions dial;
    /// An agent that ssh started leaves the talking to its launcher.
    bool came_through_ssh = false;
    std::optional<protocol::Handover> handover;
  };

  struct Callbacks {
    std::function<void()> on_joined;
    /// It may destroy the member.
    std::function<void(const member::Orphaned&)> on_orphaned;
    std::function<void(const Verdict&)> on_end;
  };

  Member(LocalNode& node, Options options, Callbacks callbacks);
  ~Member();

  void on_interrupt(int signal);
  void on_broken(const std::string& reason, int exit_code);

 private:
  class Uplink;

  void perform(const member::Action& action, const SocketEnds& ends);
  void join(const protocol::Welcome& welcome, const SocketEnds& ends);
  void take_paths(const protocol::JobNews& news);
  void on_report(const NodeReport& report);
  void end(const Verdict& verdict);

  LocalNode& node_;
  std::uint16_t port_;
  Callbacks callbacks_;
  std::string run_id_;
  std::optional<Admission> admission_;
  std::optional<int> last_attempt_;
  Lifetime lifetime_;
  OnNetworkThread<Uplink> uplink_;
};

}  // namespace dtrain::launch
