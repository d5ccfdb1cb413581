#pragma once

#include <memory>

#include "runtime/storage/messages.h"

// The channel between a rank and its agent. A session sends kFramedChannel, and then frames. The
// probe is plain Python, and sends JSON objects instead, one to a line and each with a `type`.
namespace dtrain::runtime {

/// "<attempt>:<local rank>:<name of the agent's socket>".
inline constexpr const char* kChannelVariable = "DTRAIN_CHANNEL";

/// A rank and its agent use the channel only if they agree on this.
inline constexpr int kChannelVersion = 3;
inline constexpr char kFramedChannel = 0;

/// A rank's end of the channel.
class Channel {
 public:
  virtual ~Channel() = default;

  /// Never blocks. What the other end does not take yet is sent with a later call.
  virtual void send(const channel::Request& request) = 0;

  /// The next message, if one has arrived or `waits` is set. Throws ConnectionError once the other
  /// end has gone.
  virtual std::optional<channel::Reply> receive(bool waits) = 0;
};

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
