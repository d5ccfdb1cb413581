#include "launcher/remote/agent_spec.h"

#include <unistd.h>

#include <array>

#include "dtrain/error.h"
#include "dtrain/text.h"
#include "launcher/network/protocol.h"
#include "launcher/observe/secrets.h"
#include "launcher/plan/tracking.h"
#include "runtime/ipc/handshake.h"
#include "runtime/ipc/wire.h"

namespace dtrain::launch {
namespace {

std::string read_exactly(int fd, std::size_t count) {
  std::string bytes;
  std::array<char, 16384> block;
  while (bytes.size() < count) {
    const ssize_t got = ::read(fd, block.data(), std::min(block.size(), count - bytes.size()));
    if (got < 0 && errno == EINTR) continue;
    if (got <= 0) throw wire::MalformedMessage();
    bytes.append(block.data(), static_cast<std::size_t>(got));
  }
  return bytes;
}

}  // namespace

std::string encode_agent_spec(const AgentSpec& spec) {
  return wire::encode(runtime::kProtocolVersion) + wire::frame(wire::encode(spec));
}

AgentSpec read_agent_spec(int fd) {
  try {
    if (::isatty(fd) != 0) throw wire::MalformedMessage();
    const auto version = wire::decode<int>(read_exactly(fd, sizeof(std::uint64_t)));
    if (version != runtime::kProtocolVersion) {
      throw InputError(
          strf("its dtrain speaks protocol version {} and the launcher's {}; install the same "
               "release everywhere",
               runtime::kProtocolVersion, version));
    }
    const auto header = wire::decode<wire::FrameHeader>(read_exactly(fd, wire::kFrameHeaderBytes));
    return wire::decode<AgentSpec>(read_exactly(fd, header.size));
  } catch (const wire::MalformedMessage&) {
    throw InputError(
        "the job did not arrive on standard input; `dtrain agent` is for dtrain launch to start, "
        "through "
        "an ssh that passes input on (no -n, no -t)");
  }
}

Environment variables_to_pass_on(const Job& job) {
  Environment passed = job.machine.environment;
  std::erase_if(passed, [&](const auto& variable) {
    const std::string& name = variable.first;
    if (is_trackers_variable(job.options(), name)) return holds_a_secret(name, variable.second);
    return !name.starts_with("NCCL_") && !name.starts_with("GLOO_") &&
           !name.starts_with("TORCH_") && name != "PYTHONPATH" && name != "PYTHON_EXEC";
  });
  return passed;
}

}  // namespace dtrain::launch
