#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "dtrain/config/field.h"
#include "dtrain/files.h"

namespace dtrain {

/// The options of `dtrain launch`. Each is a flag, a PET_ variable and a key under `launch`.
struct LaunchOptions {
  std::string nproc_per_node = "1";
  std::int64_t max_restarts = 0;
  double shutdown_timeout = 30;
  fs::path run_dir;
  bool dry_run = false;
  std::map<std::string, std::string> env;
  std::vector<std::string> command;
  bool module = false;
  bool no_python = false;
  bool standalone = false;
  std::string master_addr = "127.0.0.1";
  std::int64_t master_port = 0;
};

namespace config {

inline constexpr std::int64_t kMaxRanksPerNode = 4096;

std::vector<Field> launch_fields(LaunchOptions& options);

}  // namespace config
}  // namespace dtrain
