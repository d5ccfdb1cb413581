#include "dtrain/log/metrics_log.h"

#include <nlohmann/json.hpp>

#include "dtrain/formats/tensorboard.h"
#include "dtrain/json.h"
#include "dtrain/run_directory.h"
#include "dtrain/text.h"

namespace dtrain {
namespace {

// From the end, so that a restart does not take longer as the run grows. Cutting needs no room on
// the disk.
void drop_lines_from(const fs::path& file, std::int64_t first_step) {
  if (!fs::is_regular_file(file)) return;
  const MappedFile content(file);
  std::string_view kept = content.bytes();
  while (!kept.empty()) {
    const std::size_t start = kept.substr(0, kept.size() - 1).rfind('\n') + 1;
    const Json line = Json::parse(kept.substr(start), nullptr, /*allow_exceptions=*/false);
    if (line.contains("step") && line["step"] < first_step) break;
    kept = kept.substr(0, start);
  }
  if (kept.size() < content.bytes().size()) fs::resize_file(file, kept.size());
}

}  // namespace

struct MetricsLog::Files {
  JsonLines lines;
  formats::EventFile events;
};

MetricsLog::MetricsLog(const fs::path& folder, std::int64_t resumed_step, bool writes) {
  if (!writes) return;
  const RunDirectory run(folder);
  const std::int64_t first_step = resumed_step == 0 ? 0 : resumed_step + 1;
  try {
    fs::create_directories(folder);
    drop_lines_from(run.metrics(), first_step);
    files_ =
        std::make_unique<Files>(Files{JsonLines(run.metrics()), {run.tensorboard(), first_step}});
  } catch (const std::system_error& error) {
    complain(error);
  }
}

MetricsLog::~MetricsLog() = default;

void MetricsLog::write(const Figures& figures) {
  if (!files_) return;
  Json line{{"split", figures.split}, {"step", figures.step}, {"epoch", figures.epoch}};
  std::map<std::string, double> scalars;
  for (const auto& [name, value] : figures.values) {
    line[name] = value;
    scalars[strf("{}/{}", figures.split, name)] = value;
  }
  for (const auto& [name, count] : figures.counts) line[name] = count;
  if (!figures.confusion_matrix.empty()) line["confusion_matrix"] = figures.confusion_matrix;
  try {
    files_->lines.append(line);
    files_->events.write(figures.step, scalars);
  } catch (const std::system_error& error) {
    complain(error);
  }
}

void MetricsLog::complain(const std::exception& error) {
  if (!std::exchange(has_complained_, true))
    log_warning(error.what(), "; training goes on, but metrics are lost");
}

}  // namespace dtrain
