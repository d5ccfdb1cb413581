#pragma once

#include <string>
#include <variant>
#include <vector>

#include "runtime/rank/environment.h"

// What a keeper and a template say to each other, as wire frames. A template is a program that has
// done its slow loading and now forks ranks on request. launcher/python/_dtrain/standby/template.py
// is the other implementation of this protocol.
//
// A rank is forked twice over, so that it is orphaned at once and the keeper adopts it. From then
// on nothing tells it from a spawned rank.
namespace dtrain::forking {

/// Set for a template: the number of its socket.
inline constexpr const char* kSocketVariable = "DTRAIN_TEMPLATE_FD";
inline constexpr int kSocketNumber = 3;

/// Comes with the rank's stdin, stdout and stderr.
struct Request {
  std::vector<std::string> arguments;  ///< What follows the script or program.
  Environment variables;               ///< To set on top of the template's.
  std::vector<int> cpus;               ///< Empty for any.
};

/// The first reply is Ready or Refused.
struct Ready {};

/// Forking is unsafe or has failed. The template then exits.
struct Refused {
  std::string reason;
};

/// Answers a Request. The rank does not run until this is sent.
struct Forked {
  int pid = 0;
};

using Reply = std::variant<Ready, Refused, Forked>;

}  // namespace dtrain::forking
