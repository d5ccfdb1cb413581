#include "launcher/agent/local_rank.h"

#include <fcntl.h>
#include <sys/wait.h>
#include <unistd.h>

#include "dtrain/text.h"

namespace dtrain::launch {
namespace {

constexpr std::size_t kTailBytes = 32 << 10;
constexpr std::size_t kMaxErrorFileBytes = 1 << 20;
// Nobody asked for the logs in a temporary folder, and that may be in memory.
constexpr std::uint64_t kTemporaryLogBytes = 32 << 20;

}  // namespace

LocalRank::LocalRank(asio::io_context& io, Console& console, const Job& job, RankPlan plan,
                     bool is_alone)
    : plan_(std::move(plan)) {
  std::error_code ignored;  // reported with the first write
  fs::create_directories(plan_.log_dir, ignored);
  const Unfinished unfinished = is_alone          ? Unfinished::kShown
                                : plan_.rank == 0 ? Unfinished::kPromptsShown
                                                  : Unfinished::kHeld;
  for (const Stream stream : kStreams) {
    Output& output = outputs_[stream];
    auto terminal = console.terminal(stream);
    const std::string label = terminal && !is_alone ? plan_.label : "";
    if (terminal)
      terminal->columns = std::max(terminal->columns - static_cast<int>(label.size()), 1);
    output.console = console.open(stream, label, unfinished);
    output.log = std::make_unique<LogFile>(
        plan_.log_dir / strf("{}.log", name_of(stream)),
        job.paths.is_temporary ? std::optional(kTemporaryLogBytes) : std::nullopt,
        [&console](const std::string& message) { console.say(message); });
    output.stream = std::make_unique<RankStream>(
        io, terminal, [this, stream](std::string_view bytes) { pass_on(stream, bytes); },
        [&output](std::function<void()> resume) { output.console->when_ready(std::move(resume)); });
  }
}

LocalRank::~LocalRank() {
  for (const Stream stream : kStreams) outputs_[stream].stream->drain();
}

std::vector<UniqueFd> LocalRank::take_descriptors() {
  std::vector<UniqueFd> descriptors;
  descriptors.push_back(plan_.rank == 0 ? duplicate(STDIN_FILENO)
                                        : open_file("/dev/null", O_RDONLY));
  for (const Stream stream : kStreams)
    descriptors.push_back(outputs_[stream].stream->take_write_end());
  return descriptors;
}

RankEnd LocalRank::collect_evidence(int wait_status) {
  for (const Stream stream : kStreams) outputs_[stream].stream->drain();
  RankEnd end{.exit_code = WIFEXITED(wait_status) ? WEXITSTATUS(wait_status) : 0,
              .signal = WIFSIGNALED(wait_status) ? WTERMSIG(wait_status) : 0};
  if (end.succeeded()) return end;
  end.stderr_tail = stderr_tail_;
  end.error_file = try_read_file(plan_.error_file(), kMaxErrorFileBytes).value_or("");
  return end;
}

void LocalRank::pass_on(Stream stream, std::string_view bytes) {
  outputs_[stream].log->write(bytes);
  outputs_[stream].console->write(bytes);
  if (stream != Stream::kErr) return;
  stderr_tail_ += bytes;
  if (stderr_tail_.size() > 2 * kTailBytes) stderr_tail_.erase(0, stderr_tail_.size() - kTailBytes);
}

}  // namespace dtrain::launch
