#include "dtrain/checkpoint/safetensors.h"
#include "dtrain/data/fingerprint.h"
#include "dtrain/data/readers.h"
#include "dtrain/formats/array.h"
#include "dtrain/text.h"

namespace dtrain {
namespace {

constexpr std::int64_t kCifarClasses = 10;
constexpr std::int64_t kCifarRecordBytes = 1 + (3 * 32 * 32);

Dataset read_cifar_split(const std::vector<fs::path>& files) {
  std::vector<at::Tensor> images;
  std::vector<at::Tensor> labels;
  for (const fs::path& file : files) {
    const at::Tensor records = detail::read_cifar_records(file);
    images.push_back(records.slice(1, 1));
    labels.push_back(records.select(1, 0));
  }
  return detail::identified_dataset(at::cat(images).view({-1, 3, 32, 32}), at::cat(labels));
}

}  // namespace

at::Tensor detail::read_cifar_records(const fs::path& file) {
  if (std::error_code ignored; !fs::exists(file, ignored))
    formats::refuse(file,
                    "is missing; data.path must hold the binary version of CIFAR-10, unpacked");
  const auto mapped = detail::map_input(file);
  const std::int64_t bytes = std::ssize(mapped->bytes());
  if (bytes == 0 || bytes % kCifarRecordBytes != 0)
    formats::refuse(
        file, strf("is truncated: its {} bytes are not whole records of {}; fetch it again", bytes,
                   kCifarRecordBytes));
  at::Tensor records = detail::tensor_over(
      mapped->bytes(), {.shape = {bytes / kCifarRecordBytes, kCifarRecordBytes}}, mapped);
  if (const int highest = records.select(1, 0).max().item<int>(); highest >= kCifarClasses)
    formats::refuse(file, strf("is damaged: it has the label {}; fetch it again", highest));
  return records;
}

DataSplits load_cifar10(const fs::path& folder) {
  std::error_code ignored;
  const fs::path unpacked = folder / "cifar-10-batches-bin";
  const fs::path& root = fs::is_directory(unpacked, ignored) ? unpacked : folder;
  std::vector<fs::path> train;
  for (int batch = 1; batch <= 5; ++batch) train.push_back(root / strf("data_batch_{}.bin", batch));
  return {read_cifar_split(train), read_cifar_split({root / "test_batch.bin"}), kCifarClasses};
}

}  // namespace dtrain
