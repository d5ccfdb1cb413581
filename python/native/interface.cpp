// The C interface of libdtrain.so, which python/dtrain/_native.py calls through ctypes. It knows
// neither Python nor PyTorch, so one build serves every version of both.
#include <unistd.h>

#include <csignal>

#include <nlohmann/json.hpp>

#include "dtrain/error.h"
#include "python/native/object.h"
#include "runtime/rank/progress.h"
#include "runtime/session/claim.h"
#include "runtime/snapshot/fingerprint.h"
#include "runtime/storage/tree.h"

namespace dtrain::python {
namespace {

/// Takes `[name, arguments]`, and returns a reply as `dtrain_call` does.
using RawCallback = const char* (*)(const char* request);

Json call_python(RawCallback callback, const std::string& name, const Json& arguments) {
  Json reply = Json::parse(callback(to_text(Json::array({name, arguments})).c_str()));
  if (!reply.contains("error")) return std::move(reply["result"]);
  const std::string message = reply.at("message");
  if (reply["error"] == "input") throw InputError(message);
  if (reply["error"] == "damaged") throw runtime::DamagedCheckpoint(message);
  throw std::logic_error(message);
}

std::unique_ptr<Object> make(const std::string& kind, const Json& arguments, RawCallback callback) {
  if (kind == "log") return make_log(arguments);
  if (kind == "checkpoint") return open_checkpoint(arguments);
  return make_session(arguments, std::bind_front(call_python, callback));
}

/// Where a Checkpointer that is given this folder, or none, is likely to go.
std::string place_of_folder(const Json& arguments) {
  const fs::path folder = decode_path(arguments.at("folder"));
  refuse_url(folder, "the checkpoint folder");
  return encode_path(folder.empty() ? runtime::default_folder()
                                    : fs::absolute(folder).lexically_normal());
}

Json answer(Object* object, const char* text, RawCallback callback) {
  const auto failure = [](const char* kind, const std::exception& error) {
    return Json{{"error", kind}, {"message", error.what()}};
  };
  try {
    const Json request = Json::parse(text);
    const std::string name = request.at(0);
    if (name == "place_of_folder") return {{"result", place_of_folder(request.at(1))}};
    if (object == nullptr)
      return {{"result", address_of(make(name, request.at(1), callback).release())}};
    return {{"result", object->call(name, request.at(1))}};
  } catch (const InputError& error) {
    return failure("input", error);
  } catch (const NonFiniteError& error) {
    return failure("not_finite", error);
  } catch (const runtime::LostRank& error) {
    return failure("lost_rank", error);
  } catch (const runtime::DamagedCheckpoint& error) {
    return failure("damaged", error);
  } catch (const std::exception& error) {
    return failure("other", error);
  }
}

void end_if_the_loader_asks(int signal, siginfo_t* sent, void* /*context*/) {
  if (signal == SIGTERM && sent->si_pid == ::getppid()) ::_exit(0);
}

}  // namespace

extern "C" {

/// `request` is `[name, arguments]`: a method of `object`, or if that is null, a kind of object to
/// make. The reply has a `result`, or else an `error` and a `message`. It is valid until this
/// thread's next call.
const char* dtrain_call(Object* object, const char* request, RawCallback callback) {
  thread_local std::string reply;
  reply = to_text(answer(object, request, callback));
  return reply.c_str();
}

void dtrain_free(Object* object) { delete object; }

/// This comes at every step, so it does without JSON.
bool dtrain_end_step(Object* session, std::int64_t step) { return end_step(*session, step); }

std::uint64_t dtrain_fingerprint(const char* bytes, std::size_t size) {
  return runtime::fingerprint_of({bytes, size});
}

/// The optimizer steps that the probe has counted; 0 if there is no probe.
std::int64_t dtrain_counted_step() { return own_slot().step; }

/// For a data loader's worker. torchrun and a terminal signal a whole process group, and the rank
/// needs its batches until it has saved.
void dtrain_outlive_stop_signals() {
  struct sigaction action{};
  action.sa_sigaction = end_if_the_loader_asks;
  action.sa_flags = SA_SIGINFO | SA_RESTART;
  for (const int signal : {SIGTERM, SIGINT, SIGHUP, SIGUSR1}) ::sigaction(signal, &action, nullptr);
}
}

}  // namespace dtrain::python
