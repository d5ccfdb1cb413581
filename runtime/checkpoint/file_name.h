#pragma once

#include <optional>
#include <string>

namespace dtrain::runtime {

/// The name of a rank's file: "rank-00003[.frozen-<digest>][.<suffix>].safetensors".
struct FileName {
  int rank = 0;
  /// For a file of tensors that do not change, a digest of what it holds.
  std::string frozen;
  /// Keeps a save's files apart from those of an earlier save of the same step.
  std::string suffix;

  /// Nothing unless it is exactly such a name.
  static std::optional<FileName> parse(const std::string& name);

  std::string text() const;
  /// The name without a suffix, by which a snapshot or a manifest knows the file.
  std::string id() const { return FileName{rank, frozen}.text(); }
};

/// For a file in a checkpoint's own folder, or as "../step-00000100/<name>" in one beside it.
/// Nothing for any other path.
std::optional<FileName> name_in_path(const std::string& path);

/// The digest that `FileName::frozen` has for these bytes.
std::string frozen_digest(std::string_view bytes);

}  // namespace dtrain::runtime
