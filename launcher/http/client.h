#pragma once

#include <memory>
#include <optional>
#include <stdexcept>
#include <string>

#include "dtrain/files.h"
#include "launcher/clock.h"

namespace dtrain::launch::http {

class Error : public std::runtime_error {
 public:
  Error(const std::string& what, bool is_tls) : std::runtime_error(what), is_tls_(is_tls) {}

  /// The server was reached, but one end does not trust the other.
  bool is_tls() const { return is_tls_; }

 private:
  bool is_tls_;
};

/// Files in PEM form. Without `ca_cert` the system's authorities are trusted.
struct Tls {
  fs::path ca_cert;
  fs::path cert;
  fs::path key;  ///< Empty if it is in `cert`.
};

struct Request {
  std::string host;
  std::uint16_t port = 0;
  std::string target;
  std::string body;
};

/// Posts JSON, on a connection for each request. One thread at a time may use it.
class Client {
 public:
  /// Throws InputError if a file is of no use.
  explicit Client(const std::optional<Tls>& tls);
  ~Client();

  /// Returns the body of the reply, whatever its status. Throws Error.
  std::string post(const Request& request, Duration patience);

  /// Sends a request whose reply is of no interest, and which holds only until `hang_up`. It makes
  /// progress while other requests do.
  void post_and_hold(const Request& request);
  void hang_up();

  /// Returns at `deadline`, or once `wake` has been called, or when the endless reply to `stream`
  /// has a second line or fails. Only a wait without a stream uses a `wake` up.
  void wait(Time deadline, const std::optional<Request>& stream);
  /// Any thread may call this.
  void wake();

 private:
  class Impl;
  std::unique_ptr<Impl> impl_;
};

}  // namespace dtrain::launch::http
