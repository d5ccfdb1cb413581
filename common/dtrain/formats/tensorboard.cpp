// An event file is a row of checksummed records, each a tensorflow.Event. The few fields needed are
// encoded here, because a second copy of protobuf would clash with LibTorch's.
#include "dtrain/formats/tensorboard.h"

#include <fcntl.h>
#include <unistd.h>

#include <bit>

#include <boost/crc.hpp>

#include "dtrain/clock.h"
#include "dtrain/text.h"

namespace dtrain::formats {
namespace {

enum class Wire { kVarint = 0, kEightBytes = 1, kDelimited = 2, kFourBytes = 5 };

template <class Value>
std::string raw(Value value) {
  return {reinterpret_cast<const char*>(&value), sizeof value};
}

std::string varint(std::uint64_t value) {
  std::string bytes;
  for (; value > 0x7f; value >>= 7) bytes += static_cast<char>(value | 0x80);
  return bytes + static_cast<char>(value);
}

std::string field(int number, Wire wire, const std::string& content) {
  return varint((number << 3) | static_cast<int>(wire)) +
         (wire == Wire::kDelimited ? varint(content.size()) : "") + content;
}

std::string with_checksum(const std::string& bytes) {
  boost::crc_optimal<32, 0x1EDC6F41, 0xFFFFFFFF, 0xFFFFFFFF, true, true> castagnoli;
  castagnoli.process_bytes(bytes.data(), bytes.size());
  return bytes + raw(std::rotr(static_cast<std::uint32_t>(castagnoli.checksum()), 15) + 0xA282EAD8);
}

}  // namespace

EventFile::EventFile(const fs::path& folder, std::optional<std::int64_t> first_step)
    : path_(folder / strf("events.out.tfevents.{:.6f}.{}", epoch_seconds(), ::getpid())) {
  constexpr int kFileVersion = 3;
  constexpr int kSessionLog = 7;
  fs::create_directories(folder);
  file_ = open_file(path_, O_WRONLY | O_CREAT | O_APPEND);
  write_event(0, field(kFileVersion, Wire::kDelimited, "brain.Event:2"));
  const std::string status_start = field(1, Wire::kVarint, varint(1));
  if (first_step) write_event(*first_step, field(kSessionLog, Wire::kDelimited, status_start));
}

void EventFile::write(std::int64_t step, const std::map<std::string, double>& scalars) {
  constexpr int kSummary = 5;
  std::string values;
  for (const auto& [tag, value] : scalars) {
    values += field(1, Wire::kDelimited,
                    field(1, Wire::kDelimited, tag) +
                        field(2, Wire::kFourBytes, raw(static_cast<float>(value))));
  }
  write_event(step, field(kSummary, Wire::kDelimited, values));
}

void EventFile::write_event(std::int64_t step, const std::string& payload) {
  const std::string event = field(1, Wire::kEightBytes, raw(epoch_seconds())) +
                            field(2, Wire::kVarint, varint(static_cast<std::uint64_t>(step))) +
                            payload;
  const std::string record = with_checksum(raw(std::uint64_t{event.size()})) + with_checksum(event);
  if (const auto error = write_all(file_.get(), record))
    throw std::system_error(error, "cannot write " + printable(path_.native()));
}

}  // namespace dtrain::formats
