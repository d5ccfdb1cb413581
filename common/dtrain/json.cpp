#include "dtrain/json.h"

#include <fcntl.h>
#include <unistd.h>

#include <tuple>

#include <nlohmann/json.hpp>

#include "dtrain/clock.h"
#include "dtrain/text.h"

namespace dtrain {

std::string to_text(const Json& value, int indent) {
  return escape_unicode_controls(value.dump(indent, ' ', false, Json::error_handler_t::replace));
}

Json parse_shallow(std::string_view text) {
  const auto is_shallow = [](int depth, Json::parse_event_t, Json&) { return depth < 8; };
  return Json::parse(text, is_shallow, /*allow_exceptions=*/false);
}

void for_each_json_line(const fs::path& path, const std::function<void(Json&&)>& visit,
                        std::uint64_t position) {
  if (!is_present(path)) return;
  const UniqueFd file = open_file(path, O_RDONLY);
  const auto parse = [&](std::string_view line) {
    Json value = Json::parse(line, nullptr, /*allow_exceptions=*/false);
    if (value.is_object()) visit(std::move(value));
  };
  std::string block(1 << 16, '\0');
  std::string line;
  while (const std::size_t count = read_at(file.get(), position, block, path)) {
    position += count;
    std::string_view rest(block.data(), count);
    for (std::size_t end = rest.find('\n'); end != std::string_view::npos; end = rest.find('\n')) {
      parse(line.append(rest.substr(0, end)));
      line.clear();
      rest.remove_prefix(end + 1);
    }
    line += rest;
  }
  parse(line);
}

std::vector<Json> read_json_lines(const fs::path& path) {
  std::vector<Json> objects;
  for_each_json_line(path, [&](Json&& object) { objects.push_back(std::move(object)); });
  return objects;
}

JsonLines::JsonLines(fs::path path)
    : path_(std::move(path)), file_(open_file(path_, O_RDWR | O_CREAT | O_APPEND)) {
  // A power cut can leave half a line, which must not swallow the next.
  char last = '\n';
  const off_t size = ::lseek(file_.get(), 0, SEEK_END);
  if (size > 0 && ::pread(file_.get(), &last, 1, size - 1) == 1 && last != '\n')
    std::ignore = write_all(file_.get(), "\n");
}

std::string JsonLines::append(const Json& fields) {
  Json line{{"time", epoch_seconds()}};
  line.update(fields);
  const off_t size = ::lseek(file_.get(), 0, SEEK_END);
  std::string text = to_text(line) + '\n';
  if (const auto error = write_all(file_.get(), text)) {
    std::ignore = ::ftruncate(file_.get(), size);
    throw std::system_error(error, "cannot write " + printable(path_.native()));
  }
  return text;
}

}  // namespace dtrain
