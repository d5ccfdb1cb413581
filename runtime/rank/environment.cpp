#include "runtime/rank/environment.h"

#include <unistd.h>

#include <limits>
#include <optional>

#include "dtrain/error.h"
#include "dtrain/text.h"

namespace dtrain {
namespace {

constexpr int kUnbounded = std::numeric_limits<int>::max();

std::string required(const Environment& environment, const std::string& name) {
  std::string value = value_of(environment, name);
  if (value.empty()) {
    throw InputError(
        strf("{} is not set. A rank needs RANK, WORLD_SIZE, MASTER_ADDR and MASTER_PORT: set them "
             "all, or none to train alone, or start it with dtrain launch",
             name));
  }
  return value;
}

int read_integer(const Environment& environment, const std::string& name, int min, int max,
                 std::optional<int> fallback = std::nullopt) {
  if (fallback && value_of(environment, name).empty()) return *fallback;
  const std::string text = required(environment, name);
  const auto value = to_integer(trim(text));
  if (!value || *value < min || *value > max) {
    const std::string range =
        max == kUnbounded ? strf("of at least {}", min) : strf("from {} to {}", min, max);
    throw InputError(strf("{} must be an integer {}, not {}", name, range, in_quotes(text)));
  }
  return static_cast<int>(*value);
}

}  // namespace

Environment current_environment() {
  Environment environment;
  for (char** entry = environ; *entry != nullptr; ++entry) {
    const std::string_view text = *entry;
    const std::size_t equals = text.find('=');
    if (equals != std::string_view::npos) {
      environment.emplace(text.substr(0, equals), text.substr(equals + 1));
    }
  }
  return environment;
}

std::string value_of(const Environment& environment, const std::string& name) {
  const auto found = environment.find(name);
  return found == environment.end() ? "" : found->second;
}

RankEnvironment RankEnvironment::from(const Environment& environment) {
  RankEnvironment self;
  if (value_of(environment, "RANK").empty() && value_of(environment, "WORLD_SIZE").empty()) {
    return self;
  }
  const int world = read_integer(environment, "WORLD_SIZE", 1, kUnbounded);
  self.world_size = world;
  self.rank = read_integer(environment, "RANK", 0, world - 1);
  self.local_world_size = read_integer(environment, "LOCAL_WORLD_SIZE", 1, world, world);
  self.local_rank = read_integer(environment, "LOCAL_RANK", 0, self.local_world_size - 1,
                                 self.rank % self.local_world_size);
  self.node_count = read_integer(environment, "GROUP_WORLD_SIZE", 1, world, 1);
  self.node_rank = read_integer(environment, "GROUP_RANK", 0, world - 1, 0);
  self.attempt = read_integer(environment, "TORCHELASTIC_RESTART_COUNT", 0, kUnbounded, 0);
  if (world > 1 || !value_of(environment, "MASTER_PORT").empty()) {
    self.master_addr = required(environment, "MASTER_ADDR");
    self.master_port =
        static_cast<std::uint16_t>(read_integer(environment, "MASTER_PORT", 0, 65535));
  }
  self.launcher_hosts_store = value_of(environment, "TORCHELASTIC_USE_AGENT_STORE") == "True";
  return self;
}

Environment RankEnvironment::to_variables() const {
  using std::to_string;
  return {
      {"RANK", to_string(rank)},
      {"WORLD_SIZE", to_string(world_size)},
      {"LOCAL_RANK", to_string(local_rank)},
      {"LOCAL_WORLD_SIZE", to_string(local_world_size)},
      {"GROUP_RANK", to_string(node_rank)},
      {"GROUP_WORLD_SIZE", to_string(node_count)},
      {"ROLE_RANK", to_string(rank)},
      {"ROLE_WORLD_SIZE", to_string(world_size)},
      {"MASTER_ADDR", master_addr},
      {"MASTER_PORT", to_string(master_port)},
      {"TORCHELASTIC_RESTART_COUNT", to_string(attempt)},
      {"TORCHELASTIC_USE_AGENT_STORE", launcher_hosts_store ? "True" : "False"},
  };
}

}  // namespace dtrain
