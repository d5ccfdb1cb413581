#include "runtime/ipc/inbox.h"

#include <sys/socket.h>
#include <unistd.h>

#include <array>
#include <cassert>
#include <cstring>

namespace dtrain {
namespace {

constexpr std::size_t kMaxPassedDescriptors = 8;

struct alignas(cmsghdr) ControlBuffer {
  std::array<char, CMSG_SPACE(kMaxPassedDescriptors * sizeof(int))> bytes{};
};

}  // namespace

ssize_t send_with_descriptors(int socket, std::string_view bytes,
                              std::span<const UniqueFd> descriptors) {
  assert(descriptors.size() <= kMaxPassedDescriptors);
  iovec data{.iov_base = const_cast<char*>(bytes.data()), .iov_len = bytes.size()};
  ControlBuffer control;
  msghdr message{.msg_iov = &data, .msg_iovlen = 1};
  if (!descriptors.empty()) {
    message.msg_control = control.bytes.data();
    message.msg_controllen = CMSG_SPACE(descriptors.size() * sizeof(int));
    cmsghdr* const header = CMSG_FIRSTHDR(&message);
    header->cmsg_level = SOL_SOCKET;
    header->cmsg_type = SCM_RIGHTS;
    header->cmsg_len = CMSG_LEN(descriptors.size() * sizeof(int));
    for (std::size_t i = 0; i < descriptors.size(); ++i) {
      const int fd = descriptors[i].get();
      std::memcpy(CMSG_DATA(header) + (i * sizeof fd), &fd, sizeof fd);
    }
  }
  return ::sendmsg(socket, &message, MSG_NOSIGNAL);
}

Inbox::Read Inbox::read_from(int socket, bool waits) {
  std::array<char, 65536> block;
  iovec data{.iov_base = block.data(), .iov_len = block.size()};
  ControlBuffer control;
  msghdr message{.msg_iov = &data,
                 .msg_iovlen = 1,
                 .msg_control = control.bytes.data(),
                 .msg_controllen = control.bytes.size()};
  const ssize_t count = TEMP_FAILURE_RETRY(
      ::recvmsg(socket, &message, MSG_CMSG_CLOEXEC | (waits ? 0 : MSG_DONTWAIT)));
  if (count <= 0) return count < 0 && errno == EAGAIN ? Read::kNothing : Read::kClosed;

  bytes_.erase(0, std::exchange(taken_, 0)).append(block.data(), static_cast<std::size_t>(count));
  const cmsghdr* const header = CMSG_FIRSTHDR(&message);
  if (header != nullptr && header->cmsg_level == SOL_SOCKET && header->cmsg_type == SCM_RIGHTS) {
    for (std::size_t offset = 0; CMSG_LEN(offset) < header->cmsg_len; offset += sizeof(int)) {
      int fd = -1;
      std::memcpy(&fd, CMSG_DATA(header) + offset, sizeof fd);
      descriptors_.emplace_back(fd);
    }
  }
  return Read::kSome;
}

std::optional<Inbox::Message> Inbox::take_frame(std::uint64_t limit) {
  using namespace wire;
  const std::string_view rest = std::string_view(bytes_).substr(taken_);
  if (rest.size() < kFrameHeaderBytes) return std::nullopt;
  const auto [size, count] = decode<FrameHeader>(rest.substr(0, kFrameHeaderBytes));
  if (size > limit || count > descriptors_.size()) throw MalformedMessage();
  if (size > rest.size() - kFrameHeaderBytes) return std::nullopt;
  taken_ += kFrameHeaderBytes + size;
  Message message{std::string(rest.substr(kFrameHeaderBytes, size))};
  for (; message.descriptors.size() < count; descriptors_.erase(descriptors_.begin()))
    message.descriptors.push_back(std::move(descriptors_.front()));
  return message;
}

std::optional<Inbox::Message> Inbox::take_line(std::uint64_t limit) {
  const std::size_t end = bytes_.find('\n', taken_);
  if (std::min(end, bytes_.size()) - taken_ > limit) throw wire::MalformedMessage();
  if (end == std::string::npos) return std::nullopt;
  const std::size_t begin = std::exchange(taken_, end + 1);
  return Message{bytes_.substr(begin, end - begin)};
}

std::optional<Inbox::Message> Inbox::await_frame(int socket) {
  std::optional<Message> frame = take_frame();
  while (!frame && read_from(socket, /*waits=*/true) == Read::kSome) frame = take_frame();
  return frame;
}

}  // namespace dtrain
