#include "launcher/mirror/mirror_process.h"

#include <fcntl.h>
#include <sys/socket.h>
#include <sys/wait.h>

#include <csignal>

#include <nlohmann/json.hpp>

#include "dtrain/error.h"
#include "dtrain/text.h"
#include "launcher/observe/secrets.h"
#include "launcher/plan/programs.h"
#include "launcher/plan/tracking.h"
#include "launcher/process/process_tree.h"
#include "launcher/process/spawn.h"
#include "runtime/descriptor_passing.h"

namespace dtrain::launch {
namespace {

/// Returns its process, and the socket on which it talks.
std::pair<pid_t, UniqueFd> start_python(const PythonSupport& support, const Machine& machine,
                                        const Environment& environment,
                                        const std::vector<std::string>& arguments) {
  auto [ours, theirs] = make_socket_pair();
  const std::array descriptors{std::move(theirs), open_file("/dev/null", O_WRONLY),
                               open_file("/dev/null", O_WRONLY)};
  const std::string chosen = value_of(environment, kTrackerPythonVariable);
  std::vector<std::string> command = support.command_for(
      chosen.empty() ? find_python(machine).native() : chosen, "mirror.process");
  command.insert(command.end(), arguments.begin(), arguments.end());
  // A scheduler may signal every process of a job, and the last checkpoint has still to go.
  return {
      spawn({command, environment, descriptors, {}, {SIGTERM, SIGINT, SIGHUP, SIGUSR1, SIGUSR2}}),
      std::move(ours)};
}

std::string without_credentials(const std::string& text, const Environment& environment) {
  std::vector<std::string> secrets;
  add_secrets(environment, Variables::kInherited, secrets);
  return printable(masked_message(text, secrets));
}

}  // namespace

void check_mirror_url(const std::string& url) {
  if (!is_url(url) || !contains(url, "://")) {
    throw InputError(
        strf("the mirror {} is no URL; give one such as s3://bucket/run or file:///mnt/run",
             in_quotes(url)));
  }
  const std::string_view rest = std::string_view(url).substr(url.find("://") + 3);
  const std::string_view host = rest.substr(0, rest.find('/'));
  if ((contains(host, "@") && host.find(':') < host.find('@')) || contains(rest, "?")) {
    throw InputError(
        "the mirror's URL has a password or a query, which would be stored with the run; give "
        "credentials in the store's own variables or files");
  }
}

fs::path fetch_from_mirror(const std::string& url, const fs::path& folder,
                           const std::string& wanted) {
  check_mirror_url(url);
  const PythonSupport support;
  const Machine machine = Machine::detect();
  const auto [pid, socket] =
      start_python(support, machine, machine.environment, {"fetch", url, folder, wanted});
  std::string text;
  std::array<char, 4096> block;
  for (ssize_t count = 0; (count = ::read(socket.get(), block.data(), block.size())) > 0;)
    text.append(block.data(), static_cast<std::size_t>(count));
  ::waitpid(pid, nullptr, 0);
  const Json answer = parse_shallow(text);
  if (answer.contains("path")) return answer["path"].get<std::string>();
  throw InputError(
      strf("cannot read the mirror {}: {}", in_quotes(url),
           without_credentials(
               answer.contains("text") ? answer["text"] : "Python has ended without a word",
               machine.environment)));
}

MirrorProcess::MirrorProcess(asio::io_context& io, const Job& job, bool is_under_way,
                             Callbacks callbacks)
    : job_(job), callbacks_(std::move(callbacks)), socket_(io), alarm_(io) {
  const char* const mode = job.options().resume ? "resume" : "begin";
  alarm_.set(Time(), [this, mode, is_under_way] { start(is_under_way ? "go_on" : mode); });
}

void MirrorProcess::start(const std::string& mode) {
  try {
    auto [pid, socket] = start_python(support_, job_.machine, tracker_environment(job_),
                                      {"serve", job_.options().mirror, job_.paths.run_dir, mode});
    pid_ = pid;
    std::ignore = write_all(socket.get(), last_line_);
    socket_.assign(socket.release());
  } catch (const std::runtime_error& error) {
    return end(strf("cannot start Python for it: {}", error.what()));
  }
  read();
}

void MirrorProcess::read() {
  socket_.async_wait(
      asio::posix::stream_descriptor::wait_read, lifetime_.guard([this](const auto& error) {
        if (error || pid_ == 0) return;
        std::array<char, 4096> block;
        const ssize_t count = ::recv(socket_.native_handle(), block.data(), block.size(), 0);
        if (count <= 0) return on_gone();
        unread_.append(block.data(), static_cast<std::size_t>(count));
        for (std::size_t end = 0; pid_ != 0 && (end = unread_.find('\n')) != std::string::npos;)
          on_message(parse_shallow(std::exchange(unread_, unread_.substr(end + 1)).substr(0, end)));
        if (pid_ != 0) read();
      }));
}

void MirrorProcess::on_message(const Json& message) {
  const std::string type = message.is_object() ? message.value("type", "") : "";
  if (type == "say") callbacks_.say(masked(message.at("text")));
  if (type == "arrived")
    callbacks_.say(strf("step {} is in the mirror", message.at("step").get<std::int64_t>()));
  if (type == "trouble") {
    callbacks_.say(strf("warning: cannot write to the mirror {}: {}; dtrain keeps trying",
                        in_quotes(job_.options().mirror), masked(message.at("text"))));
  }
  if (type == "ready" && !std::exchange(is_ready_, true))
    callbacks_.on_ready(message.at("restored"));
  if (type == "failed") end(message.at("text"));
  if (type == "done") end("");
}

// The kernel may have killed it for memory.
void MirrorProcess::on_gone() {
  constexpr int kMostRestarts = 5;
  if (!is_ready_ || ++restarts_ > kMostRestarts) return end("its Python has ended without a word");
  kill();
  start("go_on");
}

void MirrorProcess::finish(const Steps& saved) {
  last_line_ = to_text(saved) + '\n';
  if (pid_ != 0) std::ignore = write_all(socket_.native_handle(), last_line_);
}

void MirrorProcess::end(const std::string& problem) {
  kill();
  callbacks_.on_ended(problem.empty() ? ""
                                      : strf("the mirror {}: {}", in_quotes(job_.options().mirror),
                                             masked(problem)));
}

void MirrorProcess::kill() {
  const pid_t pid = std::exchange(pid_, 0);
  if (pid == 0) return;
  kill_child(pid);
  ::waitpid(pid, nullptr, 0);
  unread_.clear();
  socket_.close();
}

std::string MirrorProcess::masked(const std::string& text) const {
  return without_credentials(text, tracker_environment(job_));
}

}  // namespace dtrain::launch
