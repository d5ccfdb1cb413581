#include "launcher/process/write_watch.h"

#include <fcntl.h>
#include <linux/inet_diag.h>
#include <linux/rtnetlink.h>
#include <linux/sock_diag.h>
#include <netinet/in.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/uio.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <sstream>

#include "dtrain/files.h"
#include "dtrain/text.h"
#include "launcher/plan/machine.h"
#include "launcher/process/process_tree.h"

namespace dtrain::launch {
namespace {

// Between two looks, a heartbeat sends less than this, and a process that only wakes computes less.
constexpr std::int64_t kLeastBytesSent = 512;
constexpr std::int64_t kLeastCpuTicks = 3;
constexpr std::chrono::seconds kLongestNap(3);
// The place of tcpi_bytes_acked. The C library's tcp_info ends before it.
constexpr std::size_t kBytesAckedAt = 120;

void note_socket(const nlmsghdr& reply, std::map<std::string, std::int64_t>& sent) {
  const auto* const socket = static_cast<const inet_diag_msg*>(NLMSG_DATA(&reply));
  auto left = static_cast<int>(reply.nlmsg_len - NLMSG_LENGTH(sizeof(*socket)));
  for (const auto* field = reinterpret_cast<const rtattr*>(socket + 1); RTA_OK(field, left);
       field = RTA_NEXT(field, left)) {
    if (field->rta_type != INET_DIAG_INFO || RTA_PAYLOAD(field) < kBytesAckedAt + 8) continue;
    std::memcpy(&sent[strf("socket:[{}]", socket->idiag_inode)],
                static_cast<const char*>(RTA_DATA(field)) + kBytesAckedAt, 8);
  }
}

/// By the names that /proc gives to sockets. A process's own counters leave out what `send` sends.
std::map<std::string, std::int64_t> bytes_sent_over_tcp() {
  std::map<std::string, std::int64_t> sent;
  for (const int family : {AF_INET, AF_INET6}) {
    const UniqueFd kernel(::socket(AF_NETLINK, SOCK_DGRAM | SOCK_CLOEXEC, NETLINK_SOCK_DIAG));
    const struct {
      nlmsghdr header;
      inet_diag_req_v2 body;
    } request{{sizeof(request), SOCK_DIAG_BY_FAMILY, NLM_F_REQUEST | NLM_F_DUMP},
              {static_cast<std::uint8_t>(family), IPPROTO_TCP, 1 << (INET_DIAG_INFO - 1), 0, ~0U}};
    ::send(kernel.get(), &request, sizeof(request), 0);
    alignas(nlmsghdr) std::array<char, 32768> block;
    for (ssize_t left = 0;
         (left = ::recv(kernel.get(), block.data(), block.size(), MSG_DONTWAIT)) > 0;) {
      for (const auto* reply = reinterpret_cast<const nlmsghdr*>(block.data());
           NLMSG_OK(reply, left); reply = NLMSG_NEXT(reply, left)) {
        if (reply->nlmsg_type == SOCK_DIAG_BY_FAMILY) note_socket(*reply, sent);
      }
    }
  }
  return sent;
}

/// /proc shows the call in which a process waits, and so where it keeps the time to wake.
Duration nap_of(pid_t pid) {
  std::istringstream call(try_read_file(strf("/proc/{}/syscall", pid)).value_or(""));
  long number = -1;
  std::array<void*, 3> arguments{};
  call >> number >> arguments[0] >> arguments[1] >> arguments[2];
  timespec time{};
  const iovec here{&time, sizeof(time)};
  const iovec there{arguments[number == SYS_nanosleep ? 0 : 2], sizeof(time)};
  if ((number != SYS_nanosleep && number != SYS_clock_nanosleep) ||
      ::process_vm_readv(pid, &here, 1, &there, 1, 0) < 0)
    return {};
  const bool is_absolute = number == SYS_clock_nanosleep && arguments[1] != nullptr;
  const double left = static_cast<double>(time.tv_sec) +
                      (1e-9 * static_cast<double>(time.tv_nsec)) -
                      (is_absolute ? to_seconds(Clock::now().time_since_epoch()) : 0);
  return left > 0 && left <= kLongestNap.count() ? from_seconds(left) : Duration();
}

}  // namespace

WriteWatch::Sample WriteWatch::sample(pid_t pid, const BytesBySocket& sent) {
  const fs::path process = strf("/proc/{}", pid);
  const std::string io = try_read_file(process / "io").value_or("");
  Sample found{.bytes = number_after(io, "wchar:"),
               .calls = number_after(io, "syscw:"),
               .dirtied = number_after(io, "write_bytes:"),
               .cpu_ticks = status_of(pid).value_or(ProcessStatus{}).cpu_ticks,
               .waits_for_disk = has_thread_in_state(pid, 'D')};
  for (const fs::path& descriptor : list_directory(process / "fd")) {
    std::error_code gone;
    const std::string target = fs::read_symlink(descriptor, gone);
    if (sent.contains(target)) found.sent += sent.at(target);
    if (!target.starts_with('/') || to_integer(descriptor.filename().native()) < 3) continue;
    const std::string info = try_read_file(process / "fdinfo" / descriptor.filename()).value_or("");
    const auto flags =
        std::strtol(std::to_string(number_after(info, "flags:")).c_str(), nullptr, 8);
    if ((flags & O_ACCMODE) != O_RDONLY && (flags & O_APPEND) == 0)
      found.positions[target] = number_after(info, "pos:");
  }
  return found;
}

Work WriteWatch::compare(Sample& now, const Sample& before) {
  for (const auto& [file, position] : now.positions) {
    const auto known = before.positions.find(file);
    if (before.unfinished.contains(file) ||
        position > (known == before.positions.end() ? 0 : known->second))
      now.unfinished.insert(file);
  }
  // An event loop wakes itself with writes of 8 bytes.
  const bool only_wakes = now.bytes - before.bytes == 8 * (now.calls - before.calls);
  if ((now.bytes > before.bytes && !only_wakes) || now.dirtied > before.dirtied ||
      now.sent - before.sent >= kLeastBytesSent || !now.unfinished.empty() ||
      (now.waits_for_disk && before.waits_for_disk))
    return Work::kWrites;
  return now.cpu_ticks - before.cpu_ticks >= kLeastCpuTicks ? Work::kComputes : Work::kNone;
}

std::map<pid_t, Seen> WriteWatch::look(const std::vector<pid_t>& roots) {
  const BytesBySocket sent = bytes_sent_over_tcp();
  const std::map<pid_t, Sample> last = std::exchange(samples_, {});
  std::map<pid_t, Seen> found;
  for (const pid_t root : roots) {
    auto& [work, nap] = found[root];
    for (const pid_t pid : with_descendants({root})) {
      if (is_loader_worker(pid)) continue;
      nap = std::max(nap, nap_of(pid));
      Sample& now = samples_[pid] = sample(pid, sent);
      if (now.bytes > 0 || now.sent >= kLeastBytesSent) work = std::max(work, Work::kWroteEarlier);
      if (last.contains(pid) || last.contains(root))
        work = std::max(work, compare(now, last.contains(pid) ? last.at(pid) : Sample{}));
    }
  }
  return found;
}

}  // namespace dtrain::launch
