#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "dtrain/files.h"

// What the kernel lets this process have.
namespace dtrain {

struct CgroupFolder {
  fs::path path;
  bool is_v2 = false;

  /// Empty if there is no such file.
  std::string read(const char* v1_file, const char* v2_file) const;
};

/// Where this process's cgroup for `controller` would be, and those above it, innermost first.
std::vector<CgroupFolder> cgroup_folders(const std::string& controller);

struct Memory {
  std::int64_t total = 0;
  std::int64_t available = 0;  ///< Counting what the kernel can reclaim.
};

/// In bytes: the machine's, or the cgroup's where that has less.
Memory read_memory();

/// The number on the line that begins with `label`, in one of the kernel's tables; 0 without one.
std::int64_t number_after(const std::string& table, const std::string& label);

}  // namespace dtrain
