#pragma once

#include "dtrain/data/dataset.h"

namespace dtrain {

/// A task that needs no files: 28x28 grey images of a noisy bar, whose angle is one of 10 classes.
/// It is the same data on every rank and with every seed.
DataSplits generate_data(std::int64_t train_samples, std::int64_t test_samples);

}  // namespace dtrain
