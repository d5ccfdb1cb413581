#include "launcher/mirror/mirror_python.h"

#include <fcntl.h>
#include <sys/wait.h>

#include <csignal>

#include <boost/asio/read_until.hpp>
#include <nlohmann/json.hpp>

#include "launcher/plan/programs.h"
#include "launcher/plan/tracking.h"
#include "launcher/process/process_tree.h"
#include "launcher/process/spawn.h"
#include "runtime/ipc/descriptor_passing.h"

namespace dtrain::launch {

MirrorPython::MirrorPython(asio::io_context& io, const Machine& machine,
                           const Environment& environment,
                           const std::vector<std::string>& arguments,
                           std::function<void(const Json&)> on_message,
                           std::function<void()> on_gone)
    : socket_(io), on_message_(std::move(on_message)), on_gone_(std::move(on_gone)) {
  auto [ours, theirs] = make_socket_pair();
  const std::array descriptors{std::move(theirs), open_file("/dev/null", O_WRONLY),
                               open_file("/dev/null", O_WRONLY)};
  const std::string chosen = value_of(environment, kTrackerPythonVariable);
  std::vector<std::string> command = support_.command_for(
      chosen.empty() ? find_python(machine).native() : chosen, "mirror.process");
  command.insert(command.end(), arguments.begin(), arguments.end());
  // A scheduler may signal every process of a job, and the last checkpoint has still to go.
  pid_ = spawn({command, environment, descriptors, {}, signals_to_the_job()});
  socket_.assign(ours.release());
  read();
}

MirrorPython::~MirrorPython() {
  kill_child(pid_);
  ::waitpid(pid_, nullptr, 0);
}

void MirrorPython::send(const Json& message) {
  std::ignore = write_all(socket_.native_handle(), to_text(message) + '\n');
}

void MirrorPython::read() {
  asio::async_read_until(
      socket_, asio::dynamic_buffer(*unread_), '\n',
      lifetime_.guard([this, unread = unread_](const auto& error, std::size_t bytes) {
        if (error) return std::function(on_gone_)();
        const Json message = parse_shallow(unread->substr(0, bytes));
        unread->erase(0, bytes);
        read();
        if (message.contains("type")) std::function{on_message_}(message);
      }));
}

}  // namespace dtrain::launch
