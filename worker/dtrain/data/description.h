#pragma once

#include <string>
#include <vector>

#include "dtrain/data/dataset.h"

namespace dtrain {

/// A column of a table, or one of the numbers that a model predicts.
struct Column {
  std::string name;
  bool is_categorical = false;
  std::vector<std::string> categories;
  double mean = 0;  ///< These two are of the training part.
  double deviation = 1;
};

/// What a model's inputs and outputs mean. A run stores it, so that other data is read alike.
struct DataDescription {
  std::vector<std::int64_t> sample_shape;  ///< As it is stored, before any transform.
  std::string input_type;    ///< As NumPy calls it. For a gpt, uint8 is text and uint16 tokens.
  std::int64_t outputs = 0;  ///< Classes, tokens or numbers.
  std::vector<std::string> class_names;  ///< By number, where the data names them.
  std::vector<Column> columns;           ///< The inputs, if the data is a table.
  std::vector<Column> targets;           ///< The numbers to predict, if there are no classes.
  std::uint32_t fingerprint = 0;         ///< Of the files that the training part is from.
};

namespace detail {

/// Sets the mean and deviation of each column and target to those in `train`.
void measure_columns(DataDescription& description, const Dataset& train);

/// `data` as the model takes it: numbers are standardised, a missing one becomes the mean, and each
/// category becomes an input of 0 or 1.
Dataset standardised(const Dataset& data, const DataDescription& description);

/// The content of a run's model.json, and the way back. `file` names it in an InputError.
std::string write_description(const DataDescription& description, const Config& config);
DataDescription parse_description(const std::string& text, const fs::path& file);

}  // namespace detail
}  // namespace dtrain
