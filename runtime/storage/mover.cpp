#include "runtime/storage/mover.h"

#include "dtrain/random_id.h"
#include "dtrain/text.h"
#include "runtime/ipc/digest.h"
#include "runtime/transfer/peer.h"
#include "runtime/transfer/recovery.h"

namespace dtrain::runtime {
namespace {

// Copies of snapshots may take this share of a node's processor time, and of the network's time.
constexpr double kShareOfCores = 0.005;
constexpr double kShareOfTime = 0.25;

/// One order's work, which owns all that it uses.
struct Copying {
  CopyEnded operator()(const CopySnapshot& copy) const {
    const auto began = std::chrono::steady_clock::now();
    const double there = Peer(copy.to, key, stop).leave_copy(part, copy.with_shared, *shelf);
    const std::chrono::duration<double> took = std::chrono::steady_clock::now() - began;
    const double period =
        std::max((cpu_seconds() + there) / (kShareOfCores * cores), took.count() / kShareOfTime);
    return {.rest_seconds = period - took.count()};
  }

  CopyEnded operator()(const CopyCheckpoint& copy) const {
    const auto& [folder_key, step] = copy.checkpoint;
    Peer home(copy.from, key, stop);
    const auto seen = shelf->ranks_folder(folder_key);
    if (seen && identify_checkpoint(CheckpointFolder(*seen).path_of(step)) ==
                    home.identify(copy.checkpoint))
      return {};
    const CheckpointFolder folder(shelf->copies_folder(folder_key));
    // The metrics come first, so that no copy of a checkpoint is ever without its lines.
    keep_metrics_beside(folder, home.fetch_metrics(copy.checkpoint));
    home.fetch_checkpoint(copy.checkpoint, folder, checks);
    folder.keep_only(step);
    return {};
  }

  CopyEnded operator()(const SaveFromCopies& save) const {
    const SnapshotId& id = save.snapshot.id;
    const CheckpointFolder folder(shelf->own_folder(id.folder()));
    save_recovered(save.snapshot, key, folder, stop);
    keep_metrics_beside(folder,
                        Peer(source_of_metrics(save.snapshot), key, stop).fetch_metrics(id));
    const bool is_copy = folder.root() == shelf->copies_folder(id.folder());
    return {.folder = is_copy ? "" : within_run(folder.root(), shelf->run_dir())};
  }

  CopyEnded operator()(const auto& /*order*/) const { return {}; }

  void keep_metrics_beside(const CheckpointFolder& folder, std::string_view text) const {
    fs::create_directories(folder.root());
    const fs::path file = shelf->metrics_beside(folder.root());
    if (!read_if_present(file).value_or("").starts_with(text))
      replace_file(file, text, Durability::kPowerLoss);
  }

  std::shared_ptr<Shelf> shelf;
  std::string key;
  int cores = 1;
  std::shared_ptr<FrozenChecks> checks = std::make_shared<FrozenChecks>();
  SnapshotPart part;
  std::stop_token stop;
};

class ThreadMover final : public Mover {
 public:
  ThreadMover(Background::Post post, const std::string& secret, int cores)
      : pattern_{shelf, digest_of(hmac(secret, {"copies"})), cores}, background_(std::move(post)) {}

  void serve(SaveRoute& route, const ListeningAddress& address, const fs::path& folder) override {
    if (!route.server)
      route.server = std::make_shared<TransferServer>(
          address, TransferServer::Options{random_id() + random_id(), nullptr, folder});
    route.home = route.server->endpoint();
  }

  void save(SaveRoute& route, const SaveRequest& request, std::stop_token stop,
            Then<SaveResult> then) override {
    const auto done = std::make_shared<std::promise<void>>();
    const auto write = [route, request, stop, done] {
      if (route.last_save.valid()) route.last_save.wait();
      done->set_value_at_thread_exit();
      return route.is_home ? save_at_home(request, route.server.get(), stop)
                           : save_from_afar(request, route.home, stop);
    };
    const std::shared_future<void> own = done->get_future();
    try {
      background_.run(write, then);
      route.last_save = own;
    } catch (const std::system_error& error) {
      then({false, strf("the checkpoint of step {} is not saved: cannot start a thread: {}",
                        request.info.step, error.what())});
    }
  }

  ServerEndpoint serve(const std::string& address) override try {
    if (!server_ || server_->endpoint().node.host != address)
      server_.emplace(ListeningAddress{address, address},
                      TransferServer::Options{pattern_.key, shelf});
    return server_->endpoint();
  } catch (const std::system_error&) {
    return {{address, 0},
            pattern_.key};  // the first node that wants to leave a copy here reports it
  }

  void list(Then<std::vector<HeldCheckpoint>> then) override {
    run([from = shelf] { return from->list_checkpoints(); }, then,
        [](const char* /*problem*/) { return std::vector<HeldCheckpoint>(); });
  }

  void copy(const CopyCommand& order, const SnapshotPart& part, std::stop_token stop,
            Then<CopyEnded> then) override {
    Copying work = pattern_;
    std::tie(work.part, work.stop) = std::tie(part, stop);
    run([work, order] { return std::visit(work, order); }, then,
        [](const char* problem) { return CopyEnded{.problem = problem}; });
  }

 private:
  /// `on_failure` makes the result of work that throws, or that gets no thread.
  void run(auto work, const auto& then, auto on_failure) const {
    const auto attempt = [work = std::move(work), on_failure] {
      try {
        return work();
      } catch (const std::exception& error) {
        return on_failure(error.what());
      }
    };
    try {
      background_.run(attempt, then);
    } catch (const std::system_error& error) {
      then(on_failure(error.what()));
    }
  }

  Copying pattern_;
  std::optional<TransferServer> server_;
  Background background_;
};

}  // namespace

std::unique_ptr<Mover> make_mover(Background::Post post, const std::string& secret, int cores) {
  return std::make_unique<ThreadMover>(std::move(post), secret, cores);
}

}  // namespace dtrain::runtime
