#pragma once

#include <optional>

#include "dtrain/data/description.h"

namespace dtrain {

/// The parts of a data set, before they are standardised or transformed.
struct TaskData {
  Dataset train;
  std::optional<Dataset> validation;
  std::optional<Dataset> test;
  DataDescription description;
  std::vector<std::string> warnings;  ///< What reading skipped or converted, for one rank to say.
};

/// Reads the configured data. It starts no thread, so it may come before a fork. Throws InputError
/// naming the file that is missing or damaged.
TaskData load_task_data(const Config& config);

namespace detail {

TaskData as_task_data(const DataSplits& splits);

/// Splits the parts that `config` asks for, and that `data` lacks, off its training part.
TaskData split_by_seed(TaskData data, const Config& config);

/// One fold of the training part, counting from 0, stands as the test part.
TaskData hold_out_fold(TaskData data, const Config& config, std::int64_t fold);

/// `data.description` with the means and deviations of the training part.
DataDescription measured_description(const TaskData& data, const Config& config);

/// Samples that a trained model is given.
struct Samples {
  Dataset data;
  std::vector<std::string> files;  ///< One for each sample, if they are pictures.
  std::vector<std::string> warnings;
};

enum class Targets { kNeeded, kIgnored };

/// Reads a file or a folder as a run of `config` read its own data.
Samples read_samples(const fs::path& path, const Config& config, const DataDescription& description,
                     Targets targets);

}  // namespace detail
}  // namespace dtrain
