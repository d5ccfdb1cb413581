#include "dtrain/checkpoint/session_state.h"

#include <ATen/ATen.h>

#include "dtrain/checkpoint/saved_state.h"
#include "dtrain/config/resume.h"
#include "dtrain/text.h"
#include "runtime/snapshot/fingerprint.h"
#include "runtime/snapshot/finite.h"

namespace dtrain::detail {
namespace {

std::string digest(std::string_view text) {
  return strf("{:016x}", std::hash<std::string_view>()(text));
}

}  // namespace

runtime::Training SessionState::identify() {
  constexpr std::int64_t kSampledValues = 64;
  std::string shapes;
  std::string values;
  for (const auto& [name, parameter] : state_.parameters()) {
    shapes += c10::str(name, parameter.sizes());
    const at::Tensor flat = parameter.detach().reshape(-1);
    values += view_of(flat.slice(0, 0, kSampledValues).cpu().contiguous());
  }
  const std::vector<std::string> words =
      split(try_read_file("/proc/self/cmdline").value_or(" "), '\0');
  std::error_code ignored;
  const fs::path program = fs::read_symlink("/proc/self/exe", ignored);
  // A seed that nobody has chosen takes all 64 bits.
  const std::uint64_t seed = at::globalContext().defaultGenerator(c10::kCPU).current_seed();
  return {.program = program.filename(),
          .command = digest(program.filename().native() + '\0' +
                            join({words.begin() + 1, words.end()}, {"\0", 1})),
          .settings = {{"model", digest(shapes)}, {"config", digest(config_)}},
          .source = strf("{}", fs::last_write_time(program, ignored).time_since_epoch().count()),
          .lines = strf("{}:{}", site_.line(), site_.column()),
          .text = digest(site_.function_name()),
          .may_repeat = true,
          .seed = seed >> 32 == 0 ? std::to_string(seed) : "",
          .state = digest(values),
          .world_size = group_.size()};
}

void SessionState::load(runtime::CheckpointReader reader, const std::string& name) {
  const runtime::CheckpointInfo& info = reader.info();
  config::check_resumable(info.config, config_, strf("the checkpoint of step {}", info.step));
  SavedState saved(reader, name);
  state_.load(group_, saved, info.world_size);
}

runtime::State::Listing SessionState::list(bool /*divides*/) {
  using Holders = runtime::HeldTensor::Holders;
  using Rest = runtime::HeldTensor::Rest;
  tensors_.clear();
  values_.clear();
  memory_.clear();
  for (const auto& [key, part, holders, must_be_finite] : state_.held_tensors(group_.rank())) {
    const bool is_dense = part.values.is_non_overlapping_and_dense();
    const at::Tensor dense = is_dense ? part.values : part.values.contiguous();
    Holders whose = Holders::kThisRank;
    if (holders == HeldTensor::Holders::kAllAlike) whose = Holders::kAllAlike;
    if (holders == HeldTensor::Holders::kFirstCounts) whose = Holders::kFirstCounts;
    tensors_.push_back({key, stored_type_of(key, part.whole.defined() ? part.whole : dense),
                        runtime::Region::range(part.first, dense.numel()), whose, must_be_finite});
    // Only a module's parameters must be finite.
    if (must_be_finite && !part.values.requires_grad())
      tensors_.back().rest = Rest::kFrozenParameter;
    const at::Tensor& flat = values_.emplace_back(flat_view(dense.detach()));
    const char* const bytes = flat.is_cpu() ? view_of(flat).data() : nullptr;
    memory_.push_back(flat.numel() == 0 ? "" : bytes);
  }
  return {tensors_, memory_};
}

runtime::State::Inspection SessionState::inspect_on_device(const std::vector<std::size_t>& tensors,
                                                           bool checks) {
  constexpr std::size_t kBytesAtOnce = 16 << 20;
  Inspection found;
  std::string part;
  for (const std::size_t index : tensors) {
    const runtime::HeldTensor& tensor = tensors_[index];
    std::uint64_t& fingerprint = found.fingerprints.emplace_back();
    for (std::size_t at = 0; at < values_[index].nbytes(); at += part.size()) {
      part.resize(std::min(kBytesAtOnce, values_[index].nbytes() - at));
      read_from_device({index, at}, part);
      fingerprint += runtime::fingerprint_of(part, at);
      if (checks && tensor.must_be_finite && !runtime::is_finite(tensor.type.element, part))
        found.not_finite = tensor.name;
    }
  }
  return found;
}

void SessionState::read_from_device(runtime::Share::Origin from, std::span<char> bytes) {
  at::from_blob(bytes.data(), {std::ssize(bytes)}, at::kByte)
      .copy_(as_bytes(values_[from.tensor])
                 .narrow(0, static_cast<std::int64_t>(from.first_byte), std::ssize(bytes)));
}

// The worker's replicas are alike by construction, so it is asked for no fingerprints.
void SessionState::begin_device_copy(const runtime::Share& share,
                                     const runtime::Share::Places& places, std::span<char> /*slot*/,
                                     const std::vector<std::size_t>& /*replicas*/) {
  for (std::size_t piece = 0; piece < places.size() && !device_copy_.not_finite; ++piece) {
    const std::size_t index = share.origins()[piece].tensor;
    const std::span<char> place = places[piece];
    if (memory_[index] != nullptr || place.empty()) continue;
    read_from_device(share.origins()[piece], place);
    const runtime::HeldTensor& tensor = share.tensors()[index];
    if (tensor.must_be_finite &&
        !runtime::is_finite(tensor.type.element, {place.data(), place.size()}))
      device_copy_.not_finite = tensor.name;
  }
}

std::optional<std::string> SessionState::find_not_finite() {
  std::string name = state_.find_non_finite_parameter();
  return name.empty() ? std::nullopt : std::optional(std::move(name));
}

std::string SessionState::show(const std::string& name) const {
  return printable(replace_all(name, "/", "."));
}

}  // namespace dtrain::detail
