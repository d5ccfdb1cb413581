#pragma once

#include <functional>
#include <memory>

#include <boost/algorithm/hex.hpp>

#include "dtrain/json.h"
#include "runtime/checkpoint/reader.h"

// What the Python package calls. Arguments and results are JSON, and memory travels as its address.
namespace dtrain::python {

/// Calls the Python function of that name, and throws what it raises.
using Callback = std::function<Json(const std::string& name, const Json& arguments)>;

class Object {
 public:
  virtual ~Object() = default;
  virtual Json call(const std::string& name, const Json& arguments) = 0;
};

/// `callback` must work for as long as the session lives.
std::unique_ptr<Object> make_session(const Json& arguments, const Callback& callback);
/// Returns whether the ranks are to check in.
bool end_step(Object& session, std::int64_t step);

std::unique_ptr<Object> make_log(const Json& arguments);

std::unique_ptr<Object> open_checkpoint(const Json& arguments);
std::unique_ptr<Object> wrap_reader(runtime::CheckpointReader reader, std::string name);

/// Paths are bytes, and JSON's strings are not, so they travel in hexadecimal.
inline std::string encode_path(const fs::path& path) {
  return boost::algorithm::hex(path.native());
}
inline fs::path decode_path(const std::string& digits) { return boost::algorithm::unhex(digits); }

inline std::uintptr_t address_of(const void* memory) {
  return reinterpret_cast<std::uintptr_t>(memory);
}

template <class Value>
Value* memory_at(std::uintptr_t address) {
  return reinterpret_cast<Value*>(address);  // NOLINT(performance-no-int-to-ptr)
}

}  // namespace dtrain::python
