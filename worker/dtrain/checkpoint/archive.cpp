#include "dtrain/checkpoint/archive.h"

#include "dtrain/log/logger.h"
#include "dtrain/text.h"

namespace dtrain::detail {
namespace {

constexpr const char* kManifestKey = "manifest";

/// A file for each first part of the tensors' keys.
formats::StoredCheckpoint split_into_files(const Archive::Unpacked& snapshot) {
  std::map<std::string, TensorMap> parts;
  for (const auto& [key, tensor] : snapshot.tensors) {
    const std::size_t slash = key.find('/');
    parts[key.substr(0, slash)][key.substr(slash + 1)] = tensor;
  }
  formats::StoredCheckpoint checkpoint{snapshot.manifest};
  for (const auto& [name, tensors] : parts)
    checkpoint.files[name + ".safetensors"] = SafetensorsImage(tensors, {}).joined();
  return checkpoint;
}

std::string join_files(const formats::StoredCheckpoint& checkpoint) {
  TensorMap all;
  for (const auto& [name, content] : checkpoint.files) {
    for (const auto& [key, tensor] : decode_safetensors(content, name).tensors)
      all[strf("{}/{}", fs::path(name).stem().native(), key)] = tensor;
  }
  return Archive::pack(checkpoint.manifest, all).joined();
}

}  // namespace

SafetensorsImage Archive::pack(const formats::Manifest& manifest, const TensorMap& tensors) {
  return {tensors, {{kManifestKey, manifest.to_json()}}};
}

Archive::Unpacked Archive::unpack(std::string_view snapshot) {
  DecodedSafetensors decoded = decode_safetensors(snapshot, "a snapshot");
  return {formats::Manifest::from_json(decoded.metadata.at(kManifestKey)),
          std::move(decoded.tensors)};
}

Archive::Archive(const fs::path& folder, std::int64_t keep)
    : folder_(fs::absolute(folder)),
      keep_(keep),
      memory_(SnapshotMemory::open(fs::absolute(folder))) {}

void Archive::remember(std::int64_t step, const SafetensorsImage& snapshot) {
  if (memory_) memory_->write(step, snapshot.pieces());
}

void Archive::write(const SafetensorsImage& snapshot) {
  writing_ = std::async(std::launch::async, [folder = folder_, keep = keep_, before = flush(),
                                             bytes = snapshot.joined()] {
    const Unpacked unpacked = unpack(bytes);
    try {
      folder.write(split_into_files(unpacked), keep);
      return unpacked.manifest.step;
    } catch (const std::system_error& error) {
      log_warning("the checkpoint of step ", unpacked.manifest.step,
                  " is not saved: ", error.what(),
                  before > 0 ? strf("; that of step {} is still there", before) : "");
      return before;
    }
  });
}

std::int64_t Archive::flush() {
  if (writing_.valid()) step_on_disk_ = writing_.get();
  return step_on_disk_;
}

std::string Archive::read_latest() {
  SnapshotMemory::Snapshot recent = memory_ ? memory_->read_latest() : SnapshotMemory::Snapshot{};
  const auto stored =
      folder_.read_latest(recent.step, [](const std::string& message) { log_warning(message); });
  if (!stored) {
    if (std::error_code ignored; fs::exists(folder_.path_of(recent.step), ignored))
      step_on_disk_ = recent.step;
    return std::move(recent.content);
  }
  step_on_disk_ = stored->manifest.step;
  return join_files(*stored);
}

}  // namespace dtrain::detail
