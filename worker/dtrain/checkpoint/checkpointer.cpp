#include "dtrain/checkpoint/checkpointer.h"

#include <ATen/Context.h>

#include "dtrain/checkpoint/loss_watch.h"
#include "dtrain/checkpoint/session_state.h"
#include "runtime/session/session.h"

namespace dtrain {
namespace {

runtime::Session::Options session_options(const CheckpointOptions& options, const Group& group) {
  if (options.keep < 1) throw InputError("a Checkpointer must keep at least 1 checkpoint");
  refuse_url(options.folder, "the checkpoint folder");
  std::optional<fs::path> folder;
  if (!options.folder.empty()) {
    const bool is_default = options.folder == default_checkpoint_folder() && !options.is_of_a_run;
    folder = is_default ? fs::path() : fs::absolute(options.folder);
  }
  return {.ranks = {group.rank(), group.size(), group.timeout(),
                    [group](const std::string& text) { return group.broadcast(text); }},
          .job_rank = group.job_rank(),
          .folder = folder,
          .has_metrics = !options.is_of_a_run,
          .keep = options.keep,
          .config = options.config,
          .pace = {.every_steps = options.every_steps,
                   .every_seconds = options.every_seconds,
                   .watches_loss = true,
                   .keep_every = options.keep_every}};
}

}  // namespace

struct Checkpointer::Parts {
  Parts(Checkpointer& owner, const CheckpointOptions& options, const Group& group,
        std::source_location site)
      : state(owner, group, options.config, site),
        session(session_options(options, group), state),
        losses(group) {}

  /// Earlier saves are on the disk before the program hears that its state is not finite.
  template <class Action>
  auto guarded(const Action& action) {
    report_phase(Phase::kWaiting);
    try {
      return action();
    } catch (const NonFiniteError&) {
      session.wait_for_disk();
      throw;
    }
  }

  std::vector<double> check_in() {
    return guarded([this] {
      session.check_in();
      return losses.sum_over_ranks(session.step());
    });
  }

  detail::SessionState state;
  runtime::Session session;
  detail::LossWatch losses;
};

fs::path default_checkpoint_folder() { return runtime::default_folder(); }

Checkpointer::Checkpointer(const CheckpointOptions& options, const Group& group,
                           std::source_location site)
    : parts_(std::make_unique<Parts>(*this, options, group, site)) {
  parts_->session.catch_signals();
  if (!options.tracks_default_generators) return;
  track("cpu-random", at::globalContext().defaultGenerator(c10::kCPU));
  track("device-random", at::globalContext().defaultGenerator(group.device()));
}

Checkpointer::~Checkpointer() = default;

bool Checkpointer::can_restore() { return parts_->session.holds_state(); }

std::int64_t Checkpointer::restore() {
  report_phase(Phase::kStarting);
  return parts_->session.restore();
}

const fs::path& Checkpointer::folder() const { return parts_->session.claim().folder; }

const fs::path& Checkpointer::metrics_folder() const { return parts_->session.claim().metrics; }

bool Checkpointer::after_step(std::int64_t step, const StepEnd& end) {
  end_step(step, end.loss, end.check_in || end.save);
  return save_if_due(end.save);
}

std::vector<double> Checkpointer::end_step(std::int64_t step, const at::Tensor& loss,
                                           bool must_check_in) {
  const bool is_due = parts_->session.end_step(step);
  parts_->losses.add(loss);
  return is_due || must_check_in ? parts_->check_in() : std::vector<double>{};
}

bool Checkpointer::save_if_due(bool must_save, const std::optional<Score>& score) {
  runtime::Session& session = parts_->session;
  if ((must_save || score) && !session.has_checked_in()) parts_->check_in();
  const bool goes_on =
      !session.has_checked_in() || parts_->guarded([&] { return session.act(must_save, score); });
  report_step(session.step() + 1);
  return goes_on;
}

void Checkpointer::save() {
  if (!parts_->losses.is_empty()) parts_->check_in();
  parts_->guarded([this] { parts_->session.save_what_is_there(); });
}

void Checkpointer::save_last_step() {
  if (!parts_->losses.is_empty()) parts_->check_in();
  parts_->guarded([this] { parts_->session.save(); });
}

int Checkpointer::exit_status() { return runtime::StopSignals::exit_status(); }

std::int64_t Checkpointer::saved_step() { return parts_->session.wait_for_disk(); }

}  // namespace dtrain
