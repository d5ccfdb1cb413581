#include "launcher/remote/host_starter.h"

#include <fcntl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>

#include <boost/asio/post.hpp>
#include <boost/asio/write.hpp>

#include "dtrain/text.h"
#include "launcher/output/rank_stream.h"
#include "launcher/process/process_tree.h"
#include "launcher/process/spawn.h"
#include "launcher/remote/agent_spec.h"
#include "runtime/ipc/sockets.h"

namespace dtrain::launch {
namespace {

// An sshd, such as a jump host's, starts to drop connections when 10 are logging in at once.
constexpr std::ptrdiff_t kMostStartingAtOnce = 10;
constexpr Duration kFirstPause = std::chrono::seconds(2);
constexpr Duration kLongestPause = std::chrono::seconds(10);
constexpr std::size_t kMostHeldBytes = 16 << 10;

std::string explain(int wait_status, const std::string& complaints, const std::string& program) {
  const int status = shell_status(wait_status);
  std::vector<std::string> lines;
  for (const std::string& line : split(complaints, '\n')) {
    if (!trim(line).empty()) lines.push_back(printable(replace_all(trim(line), "dtrain: ", "")));
  }
  constexpr std::ptrdiff_t kMostLines = 6;
  if (std::ssize(lines) > kMostLines) lines.erase(lines.begin(), lines.end() - kMostLines);
  if (status == 126 || status == 127)
    lines.push_back(strf("put dtrain at {} there, or give --remote-dtrain", in_quotes(program)));
  if (status == 255) lines.emplace_back("ssh must reach it without asking anything");
  return lines.empty() ? strf("its agent ended with status {}", status) : join(lines, "; ");
}

std::string remote_program(const Job& job) {
  return job.options().remote_dtrain.empty() ? job.machine.launcher.native()
                                             : job.options().remote_dtrain;
}

}  // namespace

std::vector<std::string> agent_command(const Job& job, const Host& host) {
  const std::string& custom = job.options().ssh_command;
  if (custom.empty() && host.destination() == "localhost") return {job.machine.launcher, "agent"};
  std::vector<std::string> command =
      custom.empty() ? std::vector<std::string>{"ssh", "-T", "-o", "BatchMode=yes"}
                     : split_shell_words(custom);
  command.push_back(host.destination());
  const std::string program = remote_program(job);
  command.push_back(
      (program.starts_with("~/") ? "~/" + shell_quote(program.substr(2)) : shell_quote(program)) +
      " agent");
  return command;
}

struct HostStarter::Session {
  Session(asio::io_context& io, int place) : node_rank(place), input(io), alarm(io) {}

  int node_rank;
  pid_t pid = 0;  // until it is reaped
  std::optional<NodeId> node;
  bool is_expected = false;  // until its first agent has ended
  bool is_dialling = false;
  Duration pause{};  // before it was last dialled
  std::string problem;
  std::string spec;
  asio::posix::stream_descriptor input;
  PerStream<std::string> held;  // until it has joined
  PerStream<std::unique_ptr<Console::Source>> sources;
  PerStream<std::unique_ptr<RankStream>> streams;
  Alarm alarm;
};

HostStarter::HostStarter(asio::io_context& io, Console& console, const Job& job,
                         std::vector<std::string> addresses, std::uint16_t port,
                         Callbacks callbacks)
    : io_(io),
      console_(console),
      job_(job),
      addresses_(std::move(addresses)),
      port_(port),
      callbacks_(std::move(callbacks)),
      child_signals_(io, {SIGCHLD}, [this](int) { reap(); }) {
  const Rendezvous& rendezvous = job.rendezvous();
  for (int place = 0; place < std::ssize(rendezvous.hosts) + std::ssize(rendezvous.spare_hosts);
       ++place) {
    sessions_.push_back(std::make_unique<Session>(io, place));
    sessions_.back()->is_expected = place < std::ssize(rendezvous.hosts);
  }
  asio::post(io, [this] { start_more(); });
}

HostStarter::~HostStarter() {
  end_child(stdin_pump_);
  for (const auto& session : sessions_) end_child(session->pid);
}

void HostStarter::start_more() {
  const auto is_dialling = [](const auto& session) { return session->is_dialling; };
  while (started_ < sessions_.size() &&
         std::ranges::count_if(sessions_, is_dialling) < kMostStartingAtOnce)
    dial(*sessions_[started_++]);
  std::vector<std::string> problems;
  for (const auto& session : sessions_) {
    if (!session->is_expected || session->node) continue;
    if (session->problem.empty()) return;
    problems.push_back(
        strf("\n    {}: {}", job_.rendezvous().host_at(session->node_rank).name, session->problem));
  }
  if (!problems.empty())
    callbacks_.on_unfit(strf("{} of {} cannot run it:{}", problems.size(),
                             count_of(std::ssize(job_.rendezvous().hosts), "host"),
                             join(problems, "")));
}

void HostStarter::dial(Session& session) {
  session.is_dialling = true;
  try {
    start(session);
  } catch (const std::system_error& error) {
    fail(session, strf("cannot run {}: {}", in_quotes(agent_command(job_, {"host"})[0]),
                       error.code().message()));
    dial_later(session);
  }
}

void HostStarter::dial_later(Session& session) {
  const bool is_wanted = job_.rendezvous().has_spare_hosts || job_.options().max_restarts > 0;
  if (session.is_expected || is_stopping_ || !is_wanted) return;
  session.pause = std::clamp(2 * session.pause, kFirstPause, kLongestPause);
  session.alarm.set_in(session.pause, [this, &session] { dial(session); });
}

bool HostStarter::is_expected(int place) const {
  return place < std::ssize(sessions_) && sessions_[static_cast<std::size_t>(place)]->is_expected;
}

void HostStarter::start(Session& session) {
  const Host& host = job_.rendezvous().host_at(session.node_rank);
  session.held = {};
  if (session.input.is_open()) session.input.close();
  AgentSpec spec{request_for_host(job_.request, session.node_rank),
                 job_.run,
                 addresses_,
                 fs::current_path(),
                 variables_to_pass_on(job_),
                 {console_.terminal(Stream::kOut), console_.terminal(Stream::kErr)}};
  spec.request.rendezvous.port = port_;
  // Only the first host of the first attempt must have what a resumed run goes on from.
  if (!session.is_expected)
    spec.request.rendezvous.node_rank = session.node_rank + std::ssize(sessions_);
  session.spec = encode_agent_spec(spec);

  auto [read_end, write_end] = make_pipe();
  std::vector<UniqueFd> descriptors;
  descriptors.push_back(std::move(read_end));
  for (const Stream stream : kStreams) {
    // The bars of a host's several ranks must not climb over the launcher's own lines.
    const bool is_alone =
        sessions_.size() == 1 && (!console_.terminal(stream) || host_of_rank(job_, 1) < 0);
    session.sources[stream] =
        console_.open(stream, "", is_alone ? Unfinished::kShown : Unfinished::kPromptsShown);
    session.streams[stream] = std::make_unique<RankStream>(
        io_, RankStream::make_ends(std::nullopt),
        [this, &session, stream](std::string_view bytes) { pass_on(session, stream, bytes); },
        [&session, stream](std::function<void()> resume) {
          session.sources[stream]->when_ready(std::move(resume));
        });
    descriptors.push_back(session.streams[stream]->take_write_end());
  }
  session.pid = spawn({agent_command(job_, host), job_.machine.environment, descriptors});
  session.input.assign(write_end.release());
  asio::async_write(session.input, asio::buffer(session.spec),
                    [](const boost::system::error_code&, std::size_t) {});
  const double limit = job_.rendezvous().join_timeout;
  session.alarm.set_in(from_seconds(limit), [this, &session, limit] {
    kill_child(session.pid);
    fail(session, strf("no answer within {}", format_seconds(limit)));
    start_more();
  });
}

// Before the agent has joined, its stdout is a login script's chatter and its stderr a diagnosis.
void HostStarter::pass_on(Session& session, Stream stream, std::string_view bytes) {
  if (session.node) return session.sources[stream]->write(bytes);
  std::string& held = session.held[stream];
  held += bytes;
  held.erase(0, held.size() - std::min(held.size(), kMostHeldBytes));
}

void HostStarter::on_joined(int node_rank, NodeId node) {
  Session& session = *sessions_[static_cast<std::size_t>(node_rank) % sessions_.size()];
  if (!std::exchange(session.is_dialling, false)) return;
  session.pause = {};
  session.problem.clear();
  session.alarm.cancel();
  session.node = node;
  session.sources.err->write(session.held.err);
  session.input.native_non_blocking(false);
  forward_stdin();
  start_more();
}

void HostStarter::on_prompting(NodeId node, bool is_prompting) {
  std::erase(prompting_, node);
  if (is_prompting) prompting_.push_back(node);
  forward_stdin();
}

// A process of its own reads our stdin, because we must neither block on it nor be stopped for
// reading a terminal from the background.
void HostStarter::forward_stdin() {
  const int usual = host_of_rank(job_, job_.options().stdin_rank.value_or(-1));
  const auto reader = std::ranges::find_if(sessions_, [&](const auto& session) {
    return session->node && session->input.is_open() &&
           (prompting_.empty() ? session->node_rank == usual : session->node == prompting_[0]);
  });
  if (reader == sessions_.end() || std::exchange(stdin_reader_, reader->get()) == reader->get())
    return;
  end_child(std::exchange(stdin_pump_, 0));
  try {
    const std::array descriptors{duplicate(STDIN_FILENO),
                                 duplicate((*reader)->input.native_handle()),
                                 open_file("/dev/null", O_WRONLY)};
    stdin_pump_ = spawn({{"cat"}, job_.machine.environment, descriptors});
  } catch (const std::system_error& error) {
    console_.say("cannot pass standard input on: cat: " + error.code().message());
    end_input();
  }
}

// A host that prompts later gets a pump of its own, and so sees the end too.
void HostStarter::end_input() {
  stdin_pump_ = 0;
  if (stdin_reader_ != nullptr) stdin_reader_->input.close();
}

void HostStarter::reap() {
  if (stdin_pump_ != 0 && ::waitpid(stdin_pump_, nullptr, WNOHANG) > 0) end_input();
  for (const auto& session : sessions_) {
    int status = 0;
    if (session->pid != 0 && ::waitpid(session->pid, &status, WNOHANG) > 0)
      on_exit(*session, status);
  }
}

void HostStarter::on_exit(Session& session, int wait_status) {
  session.pid = 0;
  for (const Stream stream : kStreams) {
    session.streams[stream]->drain();
    session.streams[stream].reset();
    session.sources[stream].reset();
  }
  if (const std::optional<NodeId> node = session.node) {
    on_prompting(*node, /*is_prompting=*/false);
    callbacks_.on_disconnected(*node, "its ssh connection ended");
    session.node.reset();
    session.is_expected = false;
    if (stdin_reader_ == &session) stdin_reader_ = nullptr;
  } else {
    fail(session, explain(wait_status, session.held.err, remote_program(job_)));
    start_more();
  }
  dial_later(session);
}

void HostStarter::fail(Session& session, const std::string& problem) {
  if (!std::exchange(session.is_dialling, false)) return;
  session.alarm.cancel();
  if (std::exchange(session.problem, problem).empty() && !session.is_expected) {
    console_.say(strf("{} is not ready, and will be dialled again: {}",
                      job_.rendezvous().host_at(session.node_rank).name, problem));
  }
}

bool HostStarter::hang_up(NodeId node) {
  const auto found =
      std::ranges::find_if(sessions_, [&](const auto& one) { return one->node == node; });
  if (found == sessions_.end()) return false;
  if ((*found)->pid != 0) kill_child((*found)->pid);
  return (*found)->is_expected;
}

void HostStarter::stop_starting() {
  started_ = sessions_.size();
  is_stopping_ = true;
  for (const auto& session : sessions_) {
    if (session->node) continue;
    end_child(std::exchange(session->pid, 0));
    session->alarm.cancel();
  }
}

bool HostStarter::is_done() const {
  return std::ranges::all_of(sessions_, [](const auto& session) { return session->pid == 0; });
}

bool HostStarter::is_throttled() const {
  return std::ranges::any_of(sessions_, [](const auto& session) {
    return session->pid != 0 &&
           (session->streams.out->is_throttled() || session->streams.err->is_throttled());
  });
}

}  // namespace dtrain::launch
