#include "dtrain/log/metrics_log.h"

#include <nlohmann/json.hpp>

#include "dtrain/log/metrics_file.h"

namespace dtrain {

MetricsLog::MetricsLog(const fs::path& folder, std::int64_t resumed_step, bool writes) {
  if (writes) file_ = std::make_unique<detail::MetricsFile>(folder, resumed_step);
}

MetricsLog::~MetricsLog() = default;

void MetricsLog::write(const Figures& figures) {
  if (!file_) return;
  Json line{{"split", figures.split}, {"step", figures.step}, {"epoch", figures.epoch}};
  for (const auto& [name, value] : figures.values) line[name] = value;
  for (const auto& [name, count] : figures.counts) line[name] = count;
  if (!figures.confusion_matrix.empty()) line["confusion_matrix"] = figures.confusion_matrix;
  file_->append(line, figures.values);
}

}  // namespace dtrain
