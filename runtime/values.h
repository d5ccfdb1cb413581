#pragma once

#include <nlohmann/json.hpp>

#include "runtime/connection.h"
#include "runtime/wire.h"

// Typed messages on a Connection. In place of one, the other end may send an `error`.
namespace dtrain::runtime {

template <class Value>
void send_value(Connection& connection, const Value& value) {
  const std::string bytes = wire::encode(value);
  connection.write(to_text({{"bytes", bytes.size()}}) + '\n' + bytes);
}

template <class Value>
Value receive_value(Connection& connection) {
  const Json head = connection.receive();
  if (head.contains("error")) throw ConnectionError(head.value("error", ""));
  std::string bytes;
  connection.read(head.at("bytes"), [&](std::string_view part) { bytes += part; });
  return wire::decode<Value>(bytes);
}

}  // namespace dtrain::runtime
