#pragma once

#include <memory>

#include "runtime/storage/messages.h"

// The channel between a rank and its agent. A session sends frames. The probe is plain Python, and
// sends JSON lines to a second socket instead.
namespace dtrain::runtime {

/// "<attempt>:<local rank>:<name of the agent's socket>".
inline constexpr const char* kChannelVariable = "DTRAIN_CHANNEL";

/// A rank and its agent use the channel only if they agree on this.
inline constexpr int kChannelVersion = 3;
/// This follows that name for the socket that takes frames.
inline constexpr const char* kFramesSuffix = "/frames";

/// A rank's end of the channel.
class Channel {
 public:
  virtual ~Channel() = default;

  /// Never blocks. What the other end does not take yet is sent with a later call.
  virtual void send(const channel::Request& request) = 0;

  /// The next message, if one has arrived or `waits` is set. Throws ConnectionError once the other
  /// end has gone, or has fallen silent.
  virtual std::optional<channel::Reply> receive(bool waits) = 0;
};

/// After `patience` without a word it asks for one, and waits as long again.
std::unique_ptr<Channel> make_channel(UniqueFd socket, std::chrono::milliseconds patience);

struct AgentConnection {
  std::unique_ptr<Channel> channel;  ///< Null if no agent answers, or it speaks another version.
  std::string node;                  ///< The same for all ranks of one agent.
  std::string address;               ///< At which the job's other nodes reach this one.
  int process = 0;
};

AgentConnection connect_to_agent();

/// Tells the agent, if there is one, what ends this rank. It needs no disk and waits for no answer.
void report_error(const RecordedError& error);

}  // namespace dtrain::runtime
