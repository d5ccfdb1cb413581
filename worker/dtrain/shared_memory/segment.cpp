#include "dtrain/shared_memory/segment.h"

#include <fcntl.h>
#include <linux/futex.h>
#include <sched.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <array>
#include <atomic>

#include <climits>

#include "dtrain/text.h"

namespace dtrain::detail {
namespace {

using namespace std::chrono_literals;
using SteadyClock = std::chrono::steady_clock;

// Waking a sleeper costs more than ranks usually differ by. Yielding hands the core to whoever
// needs it, so this wastes nothing where ranks outnumber cores.
constexpr auto kTimeToYield = 2ms;
constexpr timespec kTimeBetweenChecks{.tv_nsec = 20'000'000};

// The kernel drops a process's locks when it ends, which is how the others can tell.
flock lock_of(int member) {
  return {.l_type = F_WRLCK, .l_whence = SEEK_SET, .l_start = member, .l_len = 1};
}

void wake_all(std::atomic<std::uint32_t>& word) {
  ::syscall(SYS_futex, &word, FUTEX_WAKE, INT_MAX, nullptr, nullptr, 0);
}

}  // namespace

struct alignas(128) Segment::Header {
  std::atomic<std::uint32_t> arrived;
  std::atomic<std::uint32_t> sleepers;
  alignas(64) std::atomic<std::uint32_t> meetings;
};

struct alignas(128) Segment::Seat {
  std::atomic<std::uint32_t> meetings;
  std::atomic<bool> has_given_up;
  std::array<std::atomic<std::uint64_t>, 2> signatures;
};

std::size_t Segment::slots_offset(int members) {
  constexpr std::size_t kPage = 4096;
  return (sizeof(Header) + (members * sizeof(Seat)) + kPage - 1) / kPage * kPage;
}

std::size_t Segment::total_bytes(int members) {
  return slots_offset(members) + (2 * kSlotBytes * members);
}

void Segment::reserve(int file, int members) {
  const std::size_t bytes = total_bytes(members);
  errno = may_grow_file_to(bytes) ? ::posix_fallocate(file, 0, static_cast<off_t>(bytes)) : EFBIG;
  if (errno != 0) throw_errno(strf("cannot reserve {} KiB of shared memory", bytes >> 10));
}

Segment::Segment(UniqueFd file, int member, std::vector<int> job_ranks,
                 std::chrono::milliseconds timeout)
    : file_(std::move(file)), member_(member), job_ranks_(std::move(job_ranks)), timeout_(timeout) {
  flock own = lock_of(member_);
  if (::fcntl(file_.get(), F_SETLK, &own) != 0) throw_errno("cannot lock shared memory");
  void* const memory = ::mmap(nullptr, total_bytes(size()), PROT_READ | PROT_WRITE,
                              MAP_SHARED | MAP_POPULATE, file_.get(), 0);
  if (memory == MAP_FAILED) throw_errno("cannot map shared memory");
  memory_ = static_cast<std::byte*>(memory);
}

Segment::~Segment() { ::munmap(memory_, total_bytes(size())); }

Segment::Header& Segment::header() const { return *reinterpret_cast<Header*>(memory_); }

Segment::Seat& Segment::seat(int member) const {
  return reinterpret_cast<Seat*>(memory_ + sizeof(Header))[member];
}

std::byte* Segment::slot(int member) const {
  return memory_ + slots_offset(size()) +
         (((2 * static_cast<std::size_t>(member)) + side_) * kSlotBytes);
}

void Segment::begin_round(std::uint64_t signature) {
  if (seat(member_).has_given_up) fail("connection closed after an earlier error");
  side_ = 1 - side_;
  seat(member_).signatures[side_] = signature;
}

bool Segment::has_opened() const { return header().meetings == meetings_; }

void Segment::meet() {
  Header& shared = header();
  seat(member_).meetings = ++meetings_;
  if (std::cmp_equal(++shared.arrived, size())) {
    shared.arrived = 0;
    shared.meetings = meetings_;
    if (shared.sleepers > 0) wake_all(shared.meetings);
  } else {
    wait();
  }
  for (int other = 0; other < size(); ++other) {
    if (seat(other).signatures[side_] == seat(member_).signatures[side_]) continue;
    fail(
        strf("rank {} is in another collective than rank {}, or has a tensor of another size or "
             "type",
             job_ranks_[other], job_ranks_[member_]));
  }
}

void Segment::wait() {
  const auto began = SteadyClock::now();
  while (!has_opened() && SteadyClock::now() - began < kTimeToYield) ::sched_yield();
  Header& shared = header();
  while (!has_opened()) {
    ++shared.sleepers;
    ::syscall(SYS_futex, &shared.meetings, FUTEX_WAIT, meetings_ - 1, &kTimeBetweenChecks, nullptr,
              0);
    --shared.sleepers;
    if (!has_opened()) check_on_the_others(SteadyClock::now() - began > timeout_);
  }
}

// The launcher tells a victim from a culprit by these words.
void Segment::check_on_the_others(bool is_overdue) {
  for (int other = 0; other < size(); ++other) {
    flock found = lock_of(other);
    const bool is_gone =
        other != member_ && ::fcntl(file_.get(), F_GETLK, &found) == 0 && found.l_type == F_UNLCK;
    if ((is_gone || seat(other).has_given_up) && !has_opened())
      fail(strf("connection closed by peer, rank {}", job_ranks_[other]));
  }
  for (int other = 0; is_overdue && other < size(); ++other) {
    if (seat(other).meetings == meetings_ || has_opened()) continue;
    fail(strf("timed out after {} waiting for rank {}",
              format_seconds(std::chrono::duration<double>(timeout_).count()), job_ranks_[other]));
  }
}

void Segment::give_up() {
  seat(member_).has_given_up = true;
  wake_all(header().meetings);
}

void Segment::fail(const std::string& reason) {
  give_up();
  throw std::runtime_error("c10d shared memory: " + reason);
}

}  // namespace dtrain::detail
