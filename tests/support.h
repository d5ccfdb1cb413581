#pragma once

#include <cstdlib>
#include <random>
#include <string>

#include <gmock/gmock.h>

#include "dtrain/error.h"
#include "dtrain/files.h"

namespace dtrain::test {

/// Seeded random choices for property tests.
class Dice {
 public:
  explicit Dice(unsigned seed) : engine_(seed) {}

  /// From 0 to `bound` - 1.
  std::size_t below(std::size_t bound) { return engine_() % bound; }
  bool one_in(std::size_t odds) { return below(odds) == 0; }

  std::string text(std::size_t longest, std::string_view alphabet) {
    std::string result(below(longest + 1), ' ');
    for (char& c : result) c = alphabet[below(alphabet.size())];
    return result;
  }

  std::string bytes(std::size_t longest) {
    std::string result(below(longest + 1), ' ');
    for (char& c : result) c = static_cast<char>(engine_());
    return result;
  }

 private:
  std::mt19937 engine_;
};

class TemporaryFolder {
 public:
  TemporaryFolder() {
    std::string pattern = fs::temp_directory_path() / "dtrain-test-XXXXXX";
    if (::mkdtemp(pattern.data()) == nullptr) throw_errno("mkdtemp");
    path_ = fs::canonical(pattern);
  }
  ~TemporaryFolder() {
    std::error_code ignored;
    fs::remove_all(path_, ignored);
  }
  TemporaryFolder(const TemporaryFolder&) = delete;
  TemporaryFolder& operator=(const TemporaryFolder&) = delete;

  const fs::path& path() const { return path_; }

  fs::path write(const std::string& name, std::string_view content) const {
    replace_file(path_ / name, content, Durability::kProcessCrash);
    return path_ / name;
  }

 private:
  fs::path path_;
};

/// The message of the InputError that `action` throws.
template <class Action>
std::string refusal(const Action& action) {
  try {
    action();
  } catch (const InputError& error) {
    return error.what();
  }
  return "(accepted)";
}

}  // namespace dtrain::test
