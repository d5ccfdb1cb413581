#include <algorithm>
#include <cerrno>
#include <cstring>
#include <memory>
#include <span>

#include <zlib.h>

#include "dtrain/checkpoint/safetensors.h"
#include "dtrain/data/readers.h"
#include "dtrain/formats/array_files.h"
#include "dtrain/text.h"

namespace dtrain {
namespace {

using formats::refuse;

/// zlib reads plain files as they are, so the content decides, not the suffix.
class MaybeGzipped {
 public:
  explicit MaybeGzipped(const fs::path& path)
      : path_(path), file_(gzopen(path.c_str(), "rbe"), gzclose) {
    if (!file_) refuse(path_, strf("cannot be opened: {}", std::strerror(errno)));
    gzbuffer(file_.get(), 1 << 17);
  }

  /// Until there are `count` bytes. Memory grows with what the file holds, not with what its header
  /// claims.
  void read_into(std::string& bytes, std::uint64_t count) {
    constexpr std::uint64_t kStep = 64 << 20;
    while (bytes.size() < count) {
      const std::size_t have = bytes.size();
      const auto wanted = static_cast<unsigned>(std::min(count - have, kStep));
      bytes.resize(have + wanted);
      const int got = gzread(file_.get(), bytes.data() + have, wanted);
      check_status();
      bytes.resize(have + static_cast<std::size_t>(std::max(got, 0)));
      if (std::cmp_less(got, wanted)) break;
    }
  }

  /// After a read has run into the end of the file.
  void expect_clean_end() const {
    if (is_cut_short_) refuse(path_, "is truncated: its gzip stream has no end; fetch it again");
  }

 private:
  // zlib reports a cut stream once, when it reads ahead into the cut.
  void check_status() {
    int code = Z_OK;
    gzerror(file_.get(), &code);
    if (code == Z_BUF_ERROR) {
      is_cut_short_ = true;
    } else if (code == Z_ERRNO) {
      refuse(path_, strf("cannot be read: {}", std::strerror(errno)));
    } else if (code != Z_OK) {
      refuse(path_, "is damaged: its gzip data does not unpack correctly; fetch it again");
    }
  }

  fs::path path_;
  std::unique_ptr<gzFile_s, int (*)(gzFile)> file_;
  bool is_cut_short_ = false;
};

// Publishers differ on `t10k` or `test`, on `-idx3` or `.idx3`, and on a prefix such as `emnist-`.
fs::path find_file(const fs::path& folder, const std::vector<std::string>& splits,
                   const std::string& content) {
  std::vector<fs::path> matches;
  std::error_code error;
  for (const auto& entry : fs::directory_iterator(folder, error)) {
    std::string name = replace_all(to_lower(entry.path().filename().native()), ".idx", "-idx");
    if (name.ends_with(".gz")) name.resize(name.size() - 3);
    const auto is_it = [&](const std::string& split) {
      return name.ends_with(strf("{}-{}-ubyte", split, content));
    };
    std::error_code ignored;
    if (!name.starts_with('.') && !entry.is_directory(ignored) &&
        std::ranges::any_of(splits, is_it)) {
      matches.push_back(entry.path());
    }
  }
  if (error) refuse(folder, "cannot be listed: " + error.message());
  if (matches.empty()) {
    refuse(folder, strf("has no {}-{}-ubyte, gzipped or not; data.path must be the folder that "
                        "holds the four IDX files",
                        splits[0], content));
  }
  std::ranges::sort(matches);  // an unpacked file sorts before its archive
  for (const fs::path& other : std::span(matches).subspan(1)) {
    if (other.native() != matches[0].native() + ".gz") {
      refuse(folder,
             strf("has both {} and {}; keep one data set in a folder",
                  in_quotes(matches[0].filename().native()), in_quotes(other.filename().native())));
    }
  }
  return matches[0];
}

detail::LabelledArrays read_idx_split(const fs::path& folder,
                                      const std::vector<std::string>& names) {
  const fs::path images = find_file(folder, names, "images-idx3");
  const fs::path labels = find_file(folder, names, "labels-idx1");
  return {{images, read_idx(images)}, {labels, read_idx(labels)}};
}

}  // namespace

at::Tensor read_idx(const fs::path& file) {
  MaybeGzipped input(file);
  const auto bytes = std::make_shared<std::string>();
  input.read_into(*bytes, formats::kLongestIdxHeader);
  const formats::Array array = formats::parse_idx_header(*bytes, file);
  // Asking for one byte too many is also what makes zlib verify its trailer.
  input.read_into(*bytes, array.offset + array.bytes + 1);
  formats::check_ends_with(array, bytes->size(), file);
  input.expect_clean_end();
  return detail::tensor_over(*bytes, array, bytes);
}

DataSplits load_idx_folder(const fs::path& folder) {
  const detail::LabelledArrays train = read_idx_split(folder, {"train"});
  const TaskData data = detail::parts_from_arrays(
      train, std::nullopt, read_idx_split(folder, {"t10k", "test"}), /*has_classes=*/true);
  return {data.train, *data.test, data.description.outputs};
}

}  // namespace dtrain
