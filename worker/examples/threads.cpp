// Independent trainers in the threads of one process, here a search over learning rates:
//   example-threads CONFIG.yaml FOLDER RATE...
#include <future>

#include "dtrain/config/load.h"
#include "dtrain/error.h"
#include "dtrain/log/logger.h"
#include "dtrain/runtime/rank_main.h"
#include "dtrain/train/trainer.h"

int main(int argc, char** argv) {
  return dtrain::run_as_rank([&] {
    if (argc < 4) throw dtrain::InputError("usage: example-threads CONFIG.yaml FOLDER RATE...");
    const dtrain::DataSplits data = dtrain::load_data(dtrain::load_config(argv[1]).data);
    std::map<std::string, std::future<dtrain::TrainResult>> runs;
    for (const std::string& rate : std::vector<std::string>(argv + 3, argv + argc)) {
      const auto config =
          dtrain::load_config(argv[1], {dtrain::config::parse_override("optimizer.lr=" + rate)});
      runs[rate] = std::async(std::launch::async, dtrain::train, config, data,
                              dtrain::Group::alone(), dtrain::fs::path(argv[2]) / rate);
    }
    for (auto& [rate, run] : runs)
      dtrain::log_info("lr ", rate, ": accuracy ", run.get().evaluation.accuracy);
    return 0;
  });
}
