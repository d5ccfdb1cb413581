#include <nlohmann/json.hpp>

#include "dtrain/log/metrics_file.h"
#include "python/native/object.h"
#include "runtime/session/claim.h"

namespace dtrain::python {
namespace {

class Log final : public Object {
 public:
  explicit Log(const Json& arguments)
      : folder_(arguments.contains("folder")
                    ? decode_path(arguments["folder"])
                    : runtime::folder_for_lone_metrics(arguments.at("command"))) {
    if (arguments.contains("resumed")) resumed_step_ = arguments["resumed"];
    // A program that logs nothing gets no files, but it may have logged before.
    if (detail::has_own_metrics(folder_)) file_.emplace(folder_, resumed_step_);
  }

  Json call(const std::string& name, const Json& arguments) override {
    if (name == "folder") return encode_path(fs::absolute(folder_).lexically_normal());
    detail::MetricsFile& file = file_ ? *file_ : file_.emplace(folder_, resumed_step_);
    for (const Json& given : arguments.at("lines")) {
      Json line{{"split", given.at(0)}, {"step", given.at(1)}};
      // A restart drops what was logged after the restored step, whatever step a line names.
      if (given.at(2) != given[1]) line["logged_at"] = given[2];
      detail::MetricsFile::Scalars scalars;
      for (const auto& [key, value] : given.at(3).items()) {
        // JSON has no infinity and no NaN, so those come as text, and are written as null.
        scalars[key] =
            value.is_string() ? std::stod(value.get<std::string>()) : value.get<double>();
        line[key] = value.is_string() ? Json() : value;
      }
      file.merge(line, scalars);
    }
    return {};
  }

 private:
  fs::path folder_;
  std::optional<std::int64_t> resumed_step_;
  std::optional<detail::MetricsFile> file_;
};

}  // namespace

std::unique_ptr<Object> make_log(const Json& arguments) { return std::make_unique<Log>(arguments); }

}  // namespace dtrain::python
