#include "dtrain/checkpoint/storage.h"

#include <algorithm>

#include <nlohmann/json.hpp>

#include "dtrain/error.h"
#include "dtrain/log/logger.h"
#include "dtrain/text.h"
#include "runtime/checkpoint/folder.h"
#include "runtime/rank_environment.h"
#include "runtime/snapshot/in_process.h"

namespace dtrain::detail {
namespace {

using runtime::SnapshotClient;

std::string encode_home(const SnapshotClient::Home& home) {
  return to_text({{"folder", runtime::encode_path(home.folder)},
                  {"keep", home.keep},
                  {"series", home.series},
                  {"first_number", home.first_number},
                  {"server", home.server.to_json()}});
}

SnapshotClient::Home decode_home(const std::string& text) {
  const Json fields = Json::parse(text);
  return {runtime::decode_path(fields.at("folder")), fields.at("keep"), fields.at("series"),
          fields.at("first_number"), runtime::ServerEndpoint::from_json(fields.at("server"))};
}

std::string name_of_checkpoint(const fs::path& path) {
  return "the checkpoint " + in_quotes(shown_path(path));
}

/// Rank 0's way through a folder's checkpoints, from the latest to the earliest.
class Candidates {
 public:
  explicit Candidates(const fs::path& folder) : folder_(folder) {}

  /// The next one whose manifest and sizes are in order. Throws InputError.
  std::optional<std::pair<fs::path, runtime::Manifest>> next() {
    try {
      if (!entries_) entries_ = folder_.list();
      while (tried_ < entries_->size()) {
        const fs::path& path = (*entries_)[tried_++].path;
        try {
          return std::pair(path, runtime::open_checkpoint(path));
        } catch (const runtime::DamagedCheckpoint& damage) {
          reject(damage.what());
        }
      }
      return std::nullopt;
    } catch (const std::system_error& error) {
      throw InputError(strf("the checkpoints cannot be read: {}", error.what()));
    }
  }

  /// The one that `next` gave last is damaged.
  void reject(const std::string& damage) {
    complaints_.push_back(
        strf("{} is damaged: {}", name_of_checkpoint((*entries_)[tried_ - 1].path), damage));
  }

  const std::vector<std::string>& complaints() const { return complaints_; }

  void set_damaged_aside(std::int64_t restored_step) const {
    for (std::size_t i = 0; i < complaints_.size(); ++i) {
      log_warning(complaints_[i], "; falling back to step ", restored_step);
      folder_.set_aside((*entries_)[i].path);
    }
  }

 private:
  runtime::CheckpointFolder folder_;
  std::optional<std::vector<runtime::CheckpointFolder::Entry>> entries_;
  std::size_t tried_ = 0;
  std::vector<std::string> complaints_;
};

}  // namespace

/// A checkpoint that rank 0 has found, as every rank is told of it.
struct CheckpointStorage::Offer {
  fs::path path;
  std::uint32_t identity = 0;
};

CheckpointStorage::CheckpointStorage(Group group, const fs::path& folder, std::int64_t keep,
                                     const std::string& config)
    : group_(std::move(group)) {
  runtime::AgentConnection agent = runtime::connect_to_agent();
  const std::vector<std::string> nodes = group_.all_gather(agent.node);
  const auto own = nodes.begin() + group_.rank();
  has_agent_ = std::ranges::count(nodes, "") == 0;
  if (has_agent_) {
    channel_ = std::move(agent.channel);
    peers_ = {static_cast<int>(std::count(nodes.begin(), own, *own)),
              static_cast<int>(std::ranges::count(nodes, *own)), *own == nodes[0]};
  } else {
    channel_ = runtime::make_in_process_channel([](const std::string& why) { log_warning(why); });
    peers_ = {group_.rank(), group_.size()};
  }
  open(folder, keep, {group_.rank(), group_.size(), has_agent_ ? peers_.count : 1, config},
       agent.address);
}

void CheckpointStorage::open(const fs::path& folder, std::int64_t keep,
                             const SnapshotClient::Place& place, const std::string& address) {
  if (group_.rank() == 0 && !folder.empty()) {
    Json listen;
    if (place.ranks_here < place.world_size) {
      listen = has_agent_ ? Json{{"address", address}, {"host", address}}
                          : runtime::choose_listening_address(
                                RankEnvironment::from(current_environment()).master_addr);
    }
    home_ = client_.emplace(*channel_).open_as_home(folder, keep, place, listen);
  }
  const std::string home = group_.broadcast(client_ ? encode_home(home_) : "");
  if (group_.rank() == 0 || home.empty()) return;
  home_ = decode_home(home);
  client_.emplace(*channel_).open(home_, place);
}

CheckpointStorage::~CheckpointStorage() {
  // An agent finishes a save by itself, so a failing rank need not wait, and leaves it the memory.
  if (!client_ || (has_agent_ && std::uncaught_exceptions() > 0)) return;
  try {
    client_->wait_for_saves();
    client_->close();
  } catch (const runtime::ConnectionError&) {
    log_warning("the launcher has gone, so the last checkpoint may not be saved");
  }
}

bool CheckpointStorage::can_restore_from_memory() const {
  const auto& committed = client_->committed();
  const bool fits = committed && committed->info.world_size == group_.size() &&
                    committed->files.contains(group_.rank());
  const std::int64_t number = fits ? committed->number : 0;
  const at::Tensor extremes = at::tensor({number, -number}, at::kLong);
  group_.all_reduce(extremes, Reduction::kMin);
  return number > 0 && extremes.sum().item<std::int64_t>() == 0;
}

bool CheckpointStorage::holds_state() {
  if (!client_) return false;
  if (can_restore_from_memory()) return true;
  bool is_on_disk = client_->known_checkpoint().has_value();
  try {
    if (group_.rank() == 0 && !is_on_disk)
      is_on_disk = !runtime::CheckpointFolder(home_.folder).list().empty();
  } catch (const std::system_error&) {
    is_on_disk = true;  // `restore` says what is wrong
  }
  return group_.broadcast(is_on_disk);
}

std::optional<CheckpointStorage::Restored> CheckpointStorage::restore(const Load& load) {
  const auto tell_agent = [this](bool is_accepted) {
    channel_->send({{"type", "restored"}, {"accepted", is_accepted}});
  };
  try {
    std::optional<Restored> restored;
    if (client_)
      restored = can_restore_from_memory() ? restore_from_memory(load) : restore_from_disk(load);
    tell_agent(true);
    return restored;
  } catch (const InputError&) {
    tell_agent(false);
    throw;
  }
}

CheckpointStorage::Restored CheckpointStorage::restore_from_memory(const Load& load) {
  const SnapshotClient::Committed& committed = *client_->committed();
  runtime::Manifest manifest{.info = committed.info};
  std::map<std::string, fs::path> paths;
  for (const auto& [rank, path] : committed.files) {
    manifest.merge(runtime::RankFile(rank, path).index());
    paths[runtime::rank_file_name(rank)] = path;
  }
  const std::string name = strf("the snapshot of step {}", committed.info.step);
  const auto state =
      saved_state_in({std::move(manifest), std::make_unique<runtime::LocalFiles>(paths)}, name);
  if (const auto damage = load_together([&] { load(committed.info, *state); }))
    throw std::runtime_error(strf("{} is damaged: {}", name, *damage));
  return {committed.info, group_.broadcast(committed.is_saved)};
}

std::optional<CheckpointStorage::Restored> CheckpointStorage::restore_from_disk(const Load& load) {
  Candidates candidates(home_.folder);
  while (true) {
    Offer offer;
    std::string manifest_text;
    load_together([&] {
      if (group_.rank() != 0) return;
      const auto found = candidates.next();
      if (!found) return refuse_if_any_are_missing(candidates.complaints());
      offer = {found->first, runtime::identify_checkpoint(found->first).value_or(0)};
      manifest_text = runtime::write_manifest(found->second);
    });
    manifest_text = group_.broadcast(manifest_text);
    if (manifest_text.empty()) return std::nullopt;
    offer = {group_.broadcast(offer.path.native()), group_.broadcast(offer.identity)};

    runtime::Manifest manifest = runtime::parse_manifest(manifest_text);
    const runtime::CheckpointInfo info = manifest.info;
    const auto damage = load_together([&] {
      load(info,
           *saved_state_in({std::move(manifest), files_of(offer)}, name_of_checkpoint(offer.path)));
    });
    if (damage) {
      if (group_.rank() == 0) candidates.reject(*damage);
      continue;
    }
    candidates.set_damaged_aside(info.step);
    restored_from_disk_ = info.step;
    return Restored{info};
  }
}

std::unique_ptr<runtime::CheckpointFiles> CheckpointStorage::files_of(const Offer& offer) const {
  const bool is_at_home = group_.rank() == 0 || (has_agent_ && peers_.write_to_disk);
  if (is_at_home || runtime::identify_checkpoint(offer.path) == offer.identity)
    return std::make_unique<runtime::LocalFiles>(offer.path);
  return std::make_unique<runtime::RemoteFiles>(home_.server, offer.path.filename());
}

void CheckpointStorage::refuse_if_any_are_missing(
    const std::vector<std::string>& complaints) const {
  if (!complaints.empty()) {
    throw InputError(strf("{}; there is no earlier one, so restore it, or start a new run",
                          join(complaints, "; ")));
  }
  if (const auto& known = client_->known_checkpoint()) {
    throw InputError(
        strf("the run saved step {} in {} on {}, but rank 0 finds no checkpoint there; put that "
             "folder back, run rank 0 on that host, or start a new run",
             known->step, in_quotes(shown_path(home_.folder)), printable(known->host)));
  }
}

/// Returns the damage that any rank has met. If any rank is refused, all throw its InputError.
std::optional<std::string> CheckpointStorage::load_together(
    const std::function<void()>& load) const {
  enum Result { kLoaded, kDamaged, kRefused };
  std::int64_t result = kLoaded;
  std::string problem;
  try {
    load();
  } catch (const runtime::DamagedCheckpoint& damage) {
    std::tie(result, problem) = std::pair(kDamaged, damage.what());
  } catch (const InputError& refusal) {
    std::tie(result, problem) = std::pair(kRefused, refusal.what());
  }
  // Of the ranks with the worst result, the first one speaks.
  const std::int64_t size = group_.size();
  const std::int64_t worst =
      group_.all_reduce((result * size) + (size - 1 - group_.rank()), Reduction::kMax);
  if (worst / size == kLoaded) return std::nullopt;
  problem = group_.broadcast(problem, static_cast<int>(size - 1 - (worst % size)));
  if (worst / size == kRefused) throw InputError(problem);
  return problem;
}

bool CheckpointStorage::can_snapshot() { return client_ && client_->has_free_slot() && has_agent_; }

std::optional<std::string> CheckpointStorage::take_snapshot(const std::vector<HeldTensor>& state,
                                                            const runtime::CheckpointInfo& info,
                                                            bool is_for_disk) {
  enum Result { kCopied, kNoMemory, kNotFinite };
  const Share share(state, peers_);
  int result = kCopied;
  std::optional<std::string> non_finite = is_for_disk ? share.check_the_rest() : std::nullopt;
  try {
    if (!non_finite) non_finite = share.copy_to(client_->begin(share.pieces()));
  } catch (const std::system_error& error) {
    result = kNoMemory;
    if (is_for_disk) {
      log_warning("the checkpoint of step ", info.step, " is not saved: ", error.what());
    } else if (!std::exchange(has_warned_of_memory_, true)) {
      log_warning(error.what(), "; a restart will go back to the last checkpoint");
    }
  }
  result = group_.all_reduce(non_finite ? kNotFinite : result, Reduction::kMax);
  if (result == kCopied) client_->submit(info, is_for_disk);
  return result == kNotFinite ? std::optional(non_finite.value_or("")) : std::nullopt;
}

std::int64_t CheckpointStorage::wait_for_disk() {
  if (!client_) return 0;
  client_->wait_for_saves();
  return std::max(client_->saved_step(), restored_from_disk_);
}

}  // namespace dtrain::detail
