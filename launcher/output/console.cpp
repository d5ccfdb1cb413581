#include "launcher/output/console.h"

#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>

#include "dtrain/text.h"
#include "launcher/output/line_merger.h"
#include "launcher/output/sink.h"

namespace dtrain::launch {
namespace {

using namespace std::chrono_literals;

constexpr std::size_t kMaxBacklog = 256 << 10;
// Long enough for the newline of a print() that came in two writes, too short to notice.
constexpr Duration kTerminalHold = 30ms;
constexpr Duration kPipeHold = 250ms;

bool lead_to_the_same_place(int first, int second) {
  struct stat a{};
  struct stat b{};
  return ::fstat(first, &a) == 0 && ::fstat(second, &b) == 0 && a.st_dev == b.st_dev &&
         a.st_ino == b.st_ino;
}

// With a person typing, any pause after a space may be a prompt. Otherwise only a debugger's is.
bool is_prompt(std::string_view text) {
  return text.ends_with("(Pdb) ") || text.ends_with("pdb> ") ||
         (text.ends_with(' ') && ::isatty(STDIN_FILENO) != 0);
}

}  // namespace

struct Console::Outlet {
  Outlet(Console& console, Stream which)
      : stream(which),
        fd(which == Stream::kOut ? STDOUT_FILENO : STDERR_FILENO),
        is_terminal(can_redraw(fd)),
        sink(console.io_, fd, [this, &console] { console.on_progress(*this); }),
        ticker(console.io_) {}

  void pass_on() {
    sink.write(merger.take());
    if (!is_terminal || ticker.is_set() || !merger.needs_ticks()) return;
    ticker.set_in(LineMerger::kTick, [this] {
      measure();
      // While the ranks wait for the reader, they may stand in the middle of a drawing.
      if (sink.status().backlog < kMaxBacklog) merger.tick();
      pass_on();
    });
  }

  void measure() {
    if (is_terminal) merger.set_terminal(far_terminal.value_or(terminal_size(fd)));
  }

  Stream stream;
  int fd;
  bool is_terminal;
  std::optional<TerminalSize> far_terminal;
  LineMerger merger;
  Sink sink;
  Alarm ticker;
  std::vector<std::function<void()>> waiting;
  bool error_is_told = false;
};

class Console::RankSource final : public Source {
 public:
  RankSource(asio::io_context& io, Outlet& outlet, const std::string& label, Unfinished unfinished)
      : outlet_(outlet),
        id_(outlet.is_terminal && unfinished != Unfinished::kShown
                ? outlet.merger.open_confined(label)
                : outlet.merger.open(label)),
        unfinished_(unfinished),
        hold_(io) {
    outlet_.measure();
  }

  ~RankSource() override {
    outlet_.merger.close(id_);
    outlet_.pass_on();
  }

  RankSource(const RankSource&) = delete;
  RankSource& operator=(const RankSource&) = delete;

  void write(std::string_view bytes) override {
    LineMerger& merger = outlet_.merger;
    merger.append(id_, bytes);
    if (contains(bytes, "\n")) hold_.cancel();
    const bool is_typing = outlet_.is_terminal && merger.is_showing(id_);
    if (is_typing) merger.reveal(id_);
    if (!merger.held(id_).empty() && !hold_.is_set()) {
      hold_.set_in(outlet_.is_terminal ? kTerminalHold : kPipeHold, [this] { reveal(); });
    }
    outlet_.pass_on();
  }

  void show_prompts() override { unfinished_ = std::max(unfinished_, Unfinished::kPromptsShown); }

  void when_ready(std::function<void()> resume) override {
    if (outlet_.sink.status().backlog < kMaxBacklog) return resume();
    hold_.cancel();  // the rest of the line may be waiting in the pipe
    outlet_.waiting.emplace_back(lifetime_.guard([this, resume = std::move(resume)] {
      write({});
      resume();
    }));
  }

 private:
  void reveal() {
    LineMerger& merger = outlet_.merger;
    outlet_.measure();
    if (outlet_.is_terminal || unfinished_ == Unfinished::kShown ||
        (unfinished_ == Unfinished::kPromptsShown && is_prompt(merger.held(id_)))) {
      merger.reveal(id_);
    } else {
      merger.reveal_overwritten(id_);
    }
    outlet_.pass_on();
  }

  Outlet& outlet_;
  LineMerger::Source id_;
  Unfinished unfinished_;
  Alarm hold_;
  Lifetime lifetime_;
};

Console::Console(asio::io_context& io) : io_(io), patience_alarm_(io) {
  outlets_.out = std::make_shared<Outlet>(*this, Stream::kOut);
  outlets_.err = lead_to_the_same_place(STDOUT_FILENO, STDERR_FILENO)
                     ? outlets_.out
                     : std::make_shared<Outlet>(*this, Stream::kErr);
}

Console::~Console() = default;

std::unique_ptr<Console::Source> Console::open(Stream stream, const std::string& label,
                                               Unfinished unfinished) {
  return std::make_unique<RankSource>(io_, *outlets_[stream], label, unfinished);
}

void Console::stand_in_for(const PerStream<std::optional<TerminalSize>>& terminals) {
  for (const Stream stream : kStreams) {
    outlets_[stream]->far_terminal = terminals[stream];
    outlets_[stream]->is_terminal = terminals[stream].has_value();
  }
}

std::optional<TerminalSize> Console::terminal(Stream stream) const {
  const int fd = outlets_[stream]->fd;
  return ::isatty(fd) != 0 ? std::optional(terminal_size(fd)) : outlets_[stream]->far_terminal;
}

void Console::say(const std::string& message) {
  // Nobody reads stderr, and our own lines cannot be made to wait as the ranks' can.
  if (outlets_.err->sink.status().backlog > 64 * kMaxBacklog) return;
  open(Stream::kErr, "", Unfinished::kHeld)
      ->write("dtrain: " + escape_unicode_controls(message) + '\n');
}

void Console::flush(std::optional<Duration> patience, std::function<void()> done) {
  patience_ = patience;
  flushed_ = std::move(done);
  continue_flush();
}

bool Console::has_lost_output() const {
  return std::ranges::any_of(kStreams, [this](Stream stream) {
    const Sink::Status status = outlets_[stream]->sink.status();
    return status.lost + status.backlog > 0;
  });
}

void Console::on_progress(Outlet& outlet) {
  const Sink::Status status = outlet.sink.status();
  if (status.error && &outlet != outlets_.err.get() && !std::exchange(outlet.error_is_told, true)) {
    say(strf("cannot write to stdout ({}); the job goes on, and its logs keep the output",
             status.error.message()));
  }
  if (status.backlog < kMaxBacklog) {
    for (const auto& resume : std::exchange(outlet.waiting, {})) resume();
  }
  if (flushed_) continue_flush();
}

void Console::continue_flush() {
  if (outlets_.err->sink.status().backlog == 0 &&
      (losses_are_told_ || outlets_.out->sink.status().backlog == 0)) {
    return end_flush();
  }
  patience_alarm_.set(patience_ ? Clock::now() + *patience_ : kNever, [this] { end_flush(); });
}

void Console::end_flush() {
  const Sink::Status out = outlets_.out->sink.status();
  const bool can_tell = outlets_.out != outlets_.err && outlets_.err->sink.status().backlog == 0;
  if (out.lost + out.backlog > 0 && can_tell && !std::exchange(losses_are_told_, true)) {
    say(strf(
        "lost {} of output: {}",
        count_of(static_cast<std::int64_t>(out.lost + out.backlog), "byte"),
        out.error ? "cannot write to stdout: " + out.error.message() : "nothing reads stdout"));
    return flush(1s, std::move(flushed_));
  }
  patience_alarm_.cancel();
  std::exchange(flushed_, nullptr)();
}

}  // namespace dtrain::launch
