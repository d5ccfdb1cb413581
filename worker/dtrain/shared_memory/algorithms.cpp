#include "dtrain/shared_memory/algorithms.h"

#include <algorithm>
#include <cstring>

namespace dtrain::detail::shared {
namespace {

constexpr std::size_t kCacheLine = 64;

enum class Kind : std::uint8_t { kBarrier, kAllReduce, kBroadcast, kGather, kReduceScatter };

std::uint64_t signature(Kind kind, std::size_t bytes, std::uint64_t detail = 0) {
  return (bytes << 20) ^ (detail << 4) ^ static_cast<std::uint64_t>(kind);
}

std::uint64_t code_of(Arithmetic arithmetic) {
  return (static_cast<std::uint64_t>(arithmetic.type) << 4) |
         static_cast<std::uint64_t>(arithmetic.op);
}

/// As much of the range as `all` has.
Bytes part_of(Bytes all, std::size_t offset, std::size_t length) {
  offset = std::min(offset, all.size());
  return all.subspan(offset, std::min(length, all.size() - offset));
}

void copy_bytes(std::byte* target, const std::byte* source, std::size_t bytes) {
  if (bytes > 0 && target != source) std::memcpy(target, source, bytes);
}

/// Runs `round(offset)` for each `step` of `bytes`, and once even if there are none.
template <class Round>
void in_rounds(Segment& segment, std::uint64_t call, std::size_t bytes, std::size_t step,
               const Round& round) {
  for (std::size_t offset = 0; offset == 0 || offset < bytes; offset += step) {
    segment.begin_round(call);
    round(offset);
  }
}

/// Reduces what the others have put at `offset` of their slots with this member's `own`.
void reduce_slots(Segment& segment, Arithmetic arithmetic, std::size_t offset, Bytes own,
                  std::byte* output) {
  std::vector<const std::byte*> inputs(segment.size());
  for (int member = 0; member < segment.size(); ++member)
    inputs[member] = member == segment.member() ? own.data() : segment.slot(member) + offset;
  reduce(arithmetic, inputs, output, own.size());
}

void reduce_everywhere(Segment& segment, Bytes chunk, Arithmetic arithmetic) {
  copy_bytes(segment.slot(segment.member()), chunk.data(), chunk.size());
  segment.meet();
  reduce_slots(segment, arithmetic, 0, chunk, chunk.data());
}

// One more barrier, but the work of each member does not grow with their number.
void reduce_in_shares(Segment& segment, Bytes chunk, Arithmetic arithmetic) {
  const std::size_t share = ((chunk.size() / (kCacheLine * segment.size())) + 1) * kCacheLine;
  const auto share_of = [&](int member) { return part_of(chunk, member * share, share); };
  const auto offset_of = [&](Bytes part) {
    return static_cast<std::size_t>(part.data() - chunk.data());
  };
  std::byte* const slot = segment.slot(segment.member());
  for (int member = 0; member < segment.size(); ++member) {
    const Bytes part = share_of(member);
    if (member != segment.member()) copy_bytes(slot + offset_of(part), part.data(), part.size());
  }
  segment.meet();
  const Bytes own = share_of(segment.member());
  reduce_slots(segment, arithmetic, offset_of(own), own, slot + offset_of(own));
  segment.meet();
  for (int member = 0; member < segment.size(); ++member) {
    const Bytes part = share_of(member);
    copy_bytes(part.data(), segment.slot(member) + offset_of(part), part.size());
  }
}

}  // namespace

void barrier(Segment& segment) {
  segment.begin_round(signature(Kind::kBarrier, 0));
  segment.meet();
}

void all_reduce(Segment& segment, Bytes data, Arithmetic arithmetic) {
  const bool is_light = segment.size() == 2 || data.size() * segment.size() <= 64 << 10;
  in_rounds(segment, signature(Kind::kAllReduce, data.size(), code_of(arithmetic)), data.size(),
            Segment::kSlotBytes, [&](std::size_t offset) {
              const Bytes chunk = part_of(data, offset, Segment::kSlotBytes);
              (is_light ? reduce_everywhere : reduce_in_shares)(segment, chunk, arithmetic);
            });
}

void broadcast(Segment& segment, Bytes data, int source) {
  in_rounds(segment, signature(Kind::kBroadcast, data.size(), source), data.size(),
            Segment::kSlotBytes, [&](std::size_t offset) {
              const Bytes chunk = part_of(data, offset, Segment::kSlotBytes);
              if (segment.member() == source)
                copy_bytes(segment.slot(source), chunk.data(), chunk.size());
              segment.meet();
              if (segment.member() != source)
                copy_bytes(chunk.data(), segment.slot(source), chunk.size());
            });
}

void gather(Segment& segment, Bytes input, const std::vector<Bytes>& outputs) {
  in_rounds(segment, signature(Kind::kGather, input.size()), input.size(), Segment::kSlotBytes,
            [&](std::size_t offset) {
              const Bytes chunk = part_of(input, offset, Segment::kSlotBytes);
              copy_bytes(segment.slot(segment.member()), chunk.data(), chunk.size());
              segment.meet();
              for (int member = 0; member < std::ssize(outputs); ++member) {
                const std::byte* const source =
                    member == segment.member() ? chunk.data() : segment.slot(member);
                copy_bytes(outputs[member].data() + offset, source, chunk.size());
              }
            });
}

void reduce_scatter(Segment& segment, const std::vector<Bytes>& inputs, Bytes output,
                    Arithmetic arithmetic) {
  const std::size_t share = Segment::kSlotBytes / segment.size() / kCacheLine * kCacheLine;
  const int self = segment.member();
  in_rounds(segment, signature(Kind::kReduceScatter, output.size(), code_of(arithmetic)),
            output.size(), share, [&](std::size_t offset) {
              for (int member = 0; member < segment.size(); ++member) {
                const Bytes part = part_of(inputs[member], offset, share);
                if (member != self)
                  copy_bytes(segment.slot(self) + (member * share), part.data(), part.size());
              }
              segment.meet();
              reduce_slots(segment, arithmetic, self * share, part_of(inputs[self], offset, share),
                           output.data() + offset);
            });
}

}  // namespace dtrain::detail::shared
