#pragma once

#include <sys/types.h>

#include <span>
#include <string_view>
#include <vector>

#include "dtrain/files.h"

namespace dtrain {

inline constexpr std::size_t kMaxPassedDescriptors = 8;

/// send(2) that attaches copies of `descriptors` to the first byte, and never raises SIGPIPE.
ssize_t send_with_descriptors(int socket, std::string_view bytes,
                              std::span<const UniqueFd> descriptors);

/// recv(2) that appends the descriptors that came with the bytes.
ssize_t receive_with_descriptors(int socket, std::span<char> buffer,
                                 std::vector<UniqueFd>& descriptors);

/// Two connected stream sockets, closed on exec.
std::pair<UniqueFd, UniqueFd> make_socket_pair();

/// The read end and the write end of a pipe, closed on exec.
std::pair<UniqueFd, UniqueFd> make_pipe();

}  // namespace dtrain
