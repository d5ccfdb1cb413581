#include "dtrain/json.h"

#include <fcntl.h>
#include <unistd.h>

#include <chrono>
#include <tuple>

#include <nlohmann/json.hpp>

#include "dtrain/text.h"

namespace dtrain {

std::string to_text(const Json& value, int indent) {
  return value.dump(indent, ' ', false, Json::error_handler_t::replace);
}

JsonLines::JsonLines(fs::path path)
    : path_(std::move(path)), file_(open_file(path_, O_WRONLY | O_CREAT | O_APPEND)) {}

void JsonLines::append(const Json& fields) {
  const auto now = std::chrono::floor<std::chrono::microseconds>(std::chrono::system_clock::now());
  Json line{{"time", std::chrono::duration<double>(now.time_since_epoch()).count()}};
  line.update(fields);
  const off_t size = ::lseek(file_.get(), 0, SEEK_END);
  if (const auto error = write_all(file_.get(), to_text(line) + '\n')) {
    std::ignore = ::ftruncate(file_.get(), size);
    throw std::system_error(error, "cannot write " + printable(path_.native()));
  }
}

}  // namespace dtrain
