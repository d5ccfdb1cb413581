#pragma once

#include <boost/mp11/algorithm.hpp>
#include <boost/pfr/core_name.hpp>
#include <boost/type_index/ctti_type_index.hpp>
#include <nlohmann/json.hpp>

#include "dtrain/json.h"
#include "runtime/ipc/wire.h"

// Plain structs as JSON objects, whose keys are the fields' names. An empty optional is null.
namespace dtrain {

template <class Value>
Json json_of(const Value& value) {
  if constexpr (requires { value.has_value(); }) {
    return value ? json_of(*value) : Json();
  } else if constexpr (std::is_aggregate_v<Value>) {
    Json object = Json::object();
    boost::pfr::for_each_field_with_name(
        value, [&](std::string_view name, const auto& field) { object[name] = json_of(field); });
    return object;
  } else if constexpr (requires { Value().emplace_back(); }) {
    Json list = Json::array();
    for (const auto& item : value) list.push_back(json_of(item));
    return list;
  } else {
    return value;
  }
}

/// What is missing or null stays as it is. So does what has another type, and then this returns
/// false.
template <class Value>
bool read_fields(const Json& json, Value& value) try {
  bool fits = true;
  if (json.is_null()) return fits;
  if constexpr (std::is_same_v<Value, Json>) {
    value = json;
  } else if constexpr (requires { value.has_value(); }) {
    typename Value::value_type inner{};
    fits = read_fields(json, inner);
    if (fits) value = std::move(inner);
  } else if constexpr (std::is_aggregate_v<Value>) {
    fits = json.is_object();
    boost::pfr::for_each_field_with_name(value, [&](std::string_view name, auto& field) {
      if (json.contains(name)) fits &= read_fields(json[name], field);
    });
  } else if constexpr (requires { value.emplace_back(); }) {
    fits = json.is_array();
    for (const Json& item : json) fits &= read_fields(item, value.emplace_back());
  } else {
    json.get_to(value);
  }
  return fits;
} catch (const Json::exception&) {
  return false;
}

/// For what is stored, where a field that is missing means damage.
template <class Value>
std::optional<Value> read_record(const Json& json) {
  Value value;
  bool is_whole = read_fields(json, value);
  boost::pfr::for_each_field_with_name(value, [&](std::string_view name, const auto& field) {
    is_whole &= json.contains(name) && (!json[name].is_null() || requires { field.has_value(); });
  });
  return is_whole ? std::optional(value) : std::nullopt;
}

/// A line from our own Python. Its `type` is the name of one of the structs in the variant
/// `Message`, and its other keys are that struct's fields. Throws wire::MalformedMessage.
template <class Message>
Message read_message(std::string_view line) {
  const Json json = parse_shallow(line);
  std::string type;
  if (json.contains("type")) read_fields(json["type"], type);
  type.insert(0, "::");
  std::optional<Message> message;
  boost::mp11::mp_for_each<Message>([&]<class Kind>(Kind one) {
    static const std::string kName =
        boost::typeindex::ctti_type_index::type_id<Kind>().pretty_name();
    if (kName.ends_with(type) && read_fields(json, one)) message = std::move(one);
  });
  return message ? std::move(*message) : throw wire::MalformedMessage();
}

}  // namespace dtrain
