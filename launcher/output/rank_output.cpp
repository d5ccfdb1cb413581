#include "launcher/output/rank_output.h"

#include <fcntl.h>
#include <unistd.h>

#include "dtrain/text.h"

namespace dtrain::launch {
namespace {

constexpr std::size_t kTailBytes = 32 << 10;

Unfinished unfinished_lines_of(const RankPlan& plan) {
  if (plan.is_alone) return Unfinished::kShown;
  return plan.reads_stdin ? Unfinished::kPromptsShown : Unfinished::kHeld;
}

}  // namespace

RankOutput::RankOutput(asio::io_context& io, const OutputTargets& targets, const RankPlan& plan)
    : console_(targets.console), reads_stdin_(plan.reads_stdin) {
  for (const Stream stream : kStreams) {
    const StreamPlan& wanted = plan.streams[stream];
    Route& route = routes_[stream];
    if (wanted.labelled || (plan.labelled_on_terminal && console_.terminal(stream)))
      route.label = plan.label;
    if (wanted.to_console)
      route.console = console_.open(stream, route.label, unfinished_lines_of(plan));
    if (wanted.to_console && targets.filtered[stream])
      route.filter = FilteredLog::feed(targets.filtered[stream], plan.label);
    route.log = std::make_unique<LogFile>(
        wanted.to_log ? plan.log_dir / strf("{}.log", name_of(stream)) : "", targets.log_limit,
        [this](const std::string& message) { console_.say(message); });
    if (wanted.log_is_due) route.log->write({});
    route.stream = std::make_unique<RankStream>(
        io, size_for(stream), [this, stream](std::string_view bytes) { pass_on(stream, bytes); },
        [&route](std::function<void()> resume) {
          route.console ? route.console->when_ready(std::move(resume)) : resume();
        });
  }
}

RankOutput::~RankOutput() { drain(); }

std::vector<UniqueFd> RankOutput::take_descriptors() {
  std::vector<UniqueFd> descriptors;
  descriptors.push_back(reads_stdin_ ? duplicate(STDIN_FILENO) : open_file("/dev/null", O_RDONLY));
  for (const Stream stream : kStreams)
    descriptors.push_back(routes_[stream].stream->take_write_end());
  return descriptors;
}

void RankOutput::drain() {
  for (const Stream stream : kStreams) routes_[stream].stream->drain();
}

void RankOutput::follow_terminal_size() {
  for (const Stream stream : kStreams) {
    if (const auto size = size_for(stream)) routes_[stream].stream->resize(*size);
  }
}

std::optional<Time> RankOutput::last_activity(Time now) const {
  return routes_.out.stream->is_throttled() || routes_.err.stream->is_throttled() ? now
                                                                                  : last_write_;
}

// The label takes some of the width, and a progress bar must fit in the rest.
std::optional<TerminalSize> RankOutput::size_for(Stream stream) const {
  auto size = routes_[stream].console ? console_.terminal(stream) : std::nullopt;
  if (size)
    size->columns = std::max(size->columns - static_cast<int>(routes_[stream].label.size()), 1);
  return size;
}

void RankOutput::pass_on(Stream stream, std::string_view bytes) {
  const Route& route = routes_[stream];
  last_write_ = Clock::now();
  route.log->write(bytes);
  if (route.console) route.console->write(bytes);
  if (route.filter) route.filter(bytes);
  if (stream != Stream::kErr) return;
  stderr_tail_ += bytes;
  if (stderr_tail_.size() > 2 * kTailBytes) stderr_tail_.erase(0, stderr_tail_.size() - kTailBytes);
}

}  // namespace dtrain::launch
