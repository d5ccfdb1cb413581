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

std::string label_of(const Console& console, const RankPlan& plan, Stream stream) {
  const bool is_labelled =
      plan.streams[stream].labelled || (plan.labelled_on_terminal && console.terminal(stream));
  return is_labelled ? plan.label : "";
}

// The label takes some of the width, and a progress bar must fit in the rest.
std::optional<TerminalSize> size_for(const Console& console, const RankPlan& plan, Stream stream) {
  auto size = plan.streams[stream].to_console ? console.terminal(stream) : std::nullopt;
  const auto label_width = static_cast<int>(label_of(console, plan, stream).size());
  if (size) size->columns = std::max(size->columns - label_width, 1);
  return size;
}

}  // namespace

StreamEnds make_stream_ends(const Console& console, const RankPlan& plan) {
  return {RankStream::make_ends(size_for(console, plan, Stream::kOut)),
          RankStream::make_ends(size_for(console, plan, Stream::kErr))};
}

UniqueFd open_stdin(const RankPlan& plan) {
  return plan.reads_stdin ? duplicate(STDIN_FILENO) : open_file("/dev/null", O_RDONLY);
}

RankOutput::RankOutput(asio::io_context& io, const OutputTargets& targets, const RankPlan& plan,
                       StreamEnds ends)
    : console_(targets.console), plan_(plan) {
  for (const Stream stream : kStreams) {
    const StreamPlan& wanted = plan.streams[stream];
    Route& route = routes_[stream];
    if (wanted.to_console)
      route.console =
          console_.open(stream, label_of(console_, plan, stream), unfinished_lines_of(plan));
    if (wanted.to_console && targets.filtered[stream])
      route.filter = FilteredLog::feed(targets.filtered[stream], plan.label);
    route.log = std::make_unique<LogFile>(
        wanted.to_log ? plan.log_dir / strf("{}.log", name_of(stream)) : "", targets.log_limit,
        [this](const std::string& message) { console_.say(message); });
    if (wanted.log_is_due) route.log->write({});
    route.stream = std::make_unique<RankStream>(
        io, std::move(ends[stream]),
        [this, stream](std::string_view bytes) { pass_on(stream, bytes); },
        [&route](std::function<void()> resume) {
          route.console ? route.console->when_ready(std::move(resume)) : resume();
        });
  }
  follow_terminal_size();
}

RankOutput::~RankOutput() { drain(); }

std::vector<UniqueFd> RankOutput::take_descriptors() {
  std::vector<UniqueFd> descriptors;
  descriptors.push_back(open_stdin(plan_));
  for (const Stream stream : kStreams)
    descriptors.push_back(routes_[stream].stream->take_write_end());
  return descriptors;
}

void RankOutput::drain() {
  for (const Stream stream : kStreams) routes_[stream].stream->drain();
}

void RankOutput::follow_terminal_size() {
  for (const Stream stream : kStreams) {
    if (const auto size = size_for(console_, plan_, stream)) routes_[stream].stream->resize(*size);
  }
}

void RankOutput::show_prompts() {
  for (const Stream stream : kStreams) {
    if (routes_[stream].console) routes_[stream].console->show_prompts();
  }
}

std::optional<Time> RankOutput::last_activity(Time now) const {
  if (routes_.out.stream->is_throttled() || routes_.err.stream->is_throttled()) return now;
  return std::max(routes_.out.last_write, routes_.err.last_write);
}

void RankOutput::pass_on(Stream stream, std::string_view bytes) {
  Route& route = routes_[stream];
  route.last_write = Clock::now();
  route.log->write(bytes);
  if (route.console) route.console->write(bytes);
  if (route.filter) route.filter(bytes);
  route.tail += bytes;
  if (route.tail.size() > 2 * kTailBytes) route.tail.erase(0, route.tail.size() - kTailBytes);
}

}  // namespace dtrain::launch
