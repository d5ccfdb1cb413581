#include "launcher/observe/control.h"

#include <sys/stat.h>

#include <cmath>

#include "dtrain/text.h"
#include "runtime/ipc/inbox.h"
#include "runtime/ipc/sockets.h"

namespace dtrain::launch {
namespace {

/// The launcher's answer, which is empty if it gives none. A `patience` of 0 is endless.
std::optional<std::string> exchange(const RunDirectory& run, const control::Request& request,
                                    std::chrono::seconds patience) {
  const UniqueFd socket = connect_to_abstract_socket(control::address_of(run.root()));
  if (!socket) return std::nullopt;
  if (!is_own_user(socket.get()))
    throw std::runtime_error(
        strf("the job in {} belongs to another user", in_quotes(shown_path(run.root()))));

  limit_waits(socket.get(), patience);
  if (!send_all(socket.get(), wire::frame(wire::encode(request)))) return std::nullopt;
  return Inbox().await_frame(socket.get()).value_or(Inbox::Message{}).bytes;
}

template <class Reply>
std::optional<Reply> ask(const RunDirectory& run, const control::Request& request,
                         double seconds) try {
  return wire::decode<Reply>(
      exchange(run, request, std::chrono::seconds(std::lround(seconds))).value_or(""));
} catch (const wire::MalformedMessage&) {
  return std::nullopt;  // there is no answer, or it is from another release
}

}  // namespace

std::string control::address_of(const fs::path& run_dir) {
  struct stat found{};
  ::stat(run_dir.c_str(), &found);
  return '\0' + strf("dtrain/{}/{}", found.st_dev, found.st_ino);
}

std::optional<Survey> ask_for_survey(const RunDirectory& run, Depth depth) {
  return ask<Survey>(run, depth, 8);
}

std::optional<Profiles> ask_for_profiles(const RunDirectory& run, const ProfileRequest& request) {
  return ask<Profiles>(run, request, request.patience + 60);
}

bool ask_to_stop(const RunDirectory& run) { return exchange(run, control::Stop{}, {}).has_value(); }

}  // namespace dtrain::launch
