#include "launcher/observe/control.h"

#include <sys/socket.h>
#include <sys/stat.h>
#include <unistd.h>

#include <array>

#include "dtrain/text.h"
#include "runtime/ipc/connection.h"
#include "runtime/ipc/wire.h"

namespace dtrain::launch {
namespace {

/// Everything that the launcher says until it hangs up. `patience` is in seconds; 0 is endless.
std::optional<std::string> exchange(const RunDirectory& run, const std::string& request,
                                    time_t patience) {
  const UniqueFd socket = runtime::connect_to_abstract_socket(control::address_of(run.root()));
  if (!socket) return std::nullopt;
  if (!runtime::is_own_user(socket.get()))
    throw std::runtime_error(
        strf("the job in {} belongs to another user", in_quotes(shown_path(run.root()))));

  const timeval limit{.tv_sec = patience};
  ::setsockopt(socket.get(), SOL_SOCKET, SO_RCVTIMEO, &limit, sizeof limit);
  if (write_all(socket.get(), request)) return std::nullopt;
  ::shutdown(socket.get(), SHUT_WR);
  std::string reply;
  std::array<char, 16384> block;
  for (ssize_t count = 0; (count = ::read(socket.get(), block.data(), block.size())) > 0;)
    reply.append(block.data(), static_cast<std::size_t>(count));
  return reply;
}

template <class Reply>
std::optional<Reply> ask(const RunDirectory& run, const std::string& request, time_t patience) try {
  const std::string reply = exchange(run, request, patience).value_or("");
  return reply.empty() ? std::nullopt : std::optional(wire::decode<Reply>(reply));
} catch (const wire::MalformedMessage&) {
  return std::nullopt;  // the launcher is of another release
}

}  // namespace

std::string control::address_of(const fs::path& run_dir) {
  struct stat found{};
  ::stat(run_dir.c_str(), &found);
  return '\0' + strf("dtrain/{}/{}", found.st_dev, found.st_ino);
}

std::optional<Survey> ask_for_survey(const RunDirectory& run, Depth depth) {
  return ask<Survey>(run, {depth == Depth::kStacks ? control::kAskStacks : control::kAskSurvey}, 8);
}

std::optional<Profiles> ask_for_profiles(const RunDirectory& run, const ProfileRequest& request) {
  return ask<Profiles>(run, control::kAskProfile + wire::encode(request), 0);
}

bool ask_to_stop(const RunDirectory& run) {
  return exchange(run, {control::kAskStop}, 0).has_value();
}

}  // namespace dtrain::launch
