#include "launcher/observe/log_reader.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <ranges>

#include "dtrain/text.h"

namespace dtrain::launch {
namespace {

constexpr std::uint64_t kBlockBytes = 1 << 16;

UniqueFd open_if_present(const fs::path& path) {
  UniqueFd file(::open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK));
  if (!file && errno != ENOENT) throw_errno("cannot read " + printable(path.native()));
  return file;
}

struct stat status_of(const UniqueFd& file) {
  struct stat found{};
  ::fstat(file.get(), &found);
  return found;
}

bool are_the_same(const UniqueFd& first, const UniqueFd& second) {
  return first && second && status_of(first).st_ino == status_of(second).st_ino;
}

}  // namespace

void LogReader::open_new_parts() {
  const auto is_new = [&](const UniqueFd& file) {
    return file && (parts_.empty() || !are_the_same(file, parts_.back().file));
  };
  // In this order, a rename in between gives the same file twice, and misses none.
  UniqueFd current = open_if_present(path_);
  if (current && !is_new(current)) return;
  if (UniqueFd older = open_if_present(path_.native() + ".1"); is_new(older)) {
    has_gap_ = has_gap_ || !parts_.empty();
    parts_.push_back({std::move(older)});
  }
  if (is_new(current)) parts_.push_back({std::move(current)});
}

void LogReader::skip_to_last_lines(std::uint64_t count) {
  open_new_parts();
  bool is_last_byte = true;
  std::string block;
  for (Part& part : std::views::reverse(parts_)) {
    part.position = static_cast<std::uint64_t>(status_of(part.file).st_size);
    while (count > 0 && part.position > 0) {
      block.resize(std::min(kBlockBytes, part.position));
      read_at(part.file.get(), part.position - block.size(), block, path_);
      for (auto byte = block.rbegin(); byte != block.rend(); ++byte, --part.position) {
        if (!std::exchange(is_last_byte, false) && *byte == '\n' && --count == 0) break;
      }
    }
  }
}

std::string LogReader::read() {
  // A part is complete once it has a successor, so look for that first.
  if (parts_.size() < 2) open_new_parts();
  for (; !parts_.empty(); parts_.pop_front()) {
    Part& part = parts_.front();
    const auto size = static_cast<std::uint64_t>(status_of(part.file).st_size);
    std::string block(std::min(kBlockBytes, size - std::min(size, part.position)), '\0');
    block.resize(read_at(part.file.get(), part.position, block, path_));
    part.position += block.size();
    if (!block.empty() || parts_.size() == 1) return block;
  }
  return "";
}

}  // namespace dtrain::launch
