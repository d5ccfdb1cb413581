#include "dtrain/data/idx.h"

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstring>
#include <memory>
#include <span>

#include <ATen/ATen.h>
#include <c10/util/StringUtil.h>
#include <zlib.h>

#include "dtrain/error.h"
#include "dtrain/text.h"

namespace dtrain {
namespace {

using Bytes = std::vector<std::uint8_t>;

[[noreturn]] void refuse(const fs::path& file, std::string_view problem) {
  throw InputError(strf("{}: {}", printable(file.native()), problem));
}

/// zlib reads plain files as they are, so the content decides, not the suffix.
class MaybeGzipped {
 public:
  explicit MaybeGzipped(const fs::path& path)
      : path_(path), file_(gzopen(path.c_str(), "rbe"), gzclose) {
    if (!file_) refuse(path_, strf("cannot be opened: {}", std::strerror(errno)));
    gzbuffer(file_.get(), 1 << 17);
  }

  /// Up to `count` bytes. Memory grows with what the file holds, not with what its header claims.
  Bytes read(std::uint64_t count) {
    constexpr std::uint64_t kStep = 64 << 20;
    Bytes bytes;
    while (bytes.size() < count) {
      const std::size_t have = bytes.size();
      const auto wanted = static_cast<unsigned>(std::min(count - have, kStep));
      bytes.resize(have + wanted);
      const int got = gzread(file_.get(), bytes.data() + have, wanted);
      check_status();
      bytes.resize(have + static_cast<std::size_t>(std::max(got, 0)));
      if (std::cmp_less(got, wanted)) break;
    }
    return bytes;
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

std::vector<std::int64_t> read_shape(MaybeGzipped& input, const fs::path& file) {
  constexpr std::uint8_t kUnsignedByte = 0x08;
  constexpr std::string_view kCutHeader = "is truncated: it ends inside its header; fetch it again";
  const Bytes magic = input.read(4);
  if (magic.size() < 4) refuse(file, kCutHeader);
  if (magic[0] != 0 || magic[1] != 0 || magic[3] == 0) {
    refuse(file, "is not an IDX file; a failed download may have left something else here");
  }
  if (magic[2] != kUnsignedByte) {
    refuse(file,
           strf("holds IDX type {:#04x}; only unsigned bytes (0x08) are supported", int{magic[2]}));
  }
  std::vector<std::int64_t> shape;
  while (shape.size() < magic[3]) {
    const Bytes big_endian = input.read(4);
    if (big_endian.size() < 4) refuse(file, kCutHeader);
    shape.push_back(0);
    for (const std::uint8_t byte : big_endian) shape.back() = (shape.back() << 8) | byte;
  }
  return shape;
}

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

struct Split {
  fs::path image_file;
  at::Tensor images;
  at::Tensor labels;

  std::int64_t classes() const {
    const auto* const first = labels.const_data_ptr<std::uint8_t>();
    return 1 + *std::max_element(first, first + labels.numel());
  }
};

Split read_split(const fs::path& folder, const std::vector<std::string>& names) {
  const fs::path image_file = find_file(folder, names, "images-idx3");
  const fs::path label_file = find_file(folder, names, "labels-idx1");
  const at::Tensor images = read_idx(image_file);
  const at::Tensor labels = read_idx(label_file);
  if (images.dim() != 3 && images.dim() != 4) {
    refuse(image_file, c10::str("should hold images, but has the shape ", images.sizes()));
  }
  if (labels.dim() != 1) {
    refuse(label_file, c10::str("should hold labels, but has the shape ", labels.sizes()));
  }
  if (labels.size(0) != images.size(0)) {
    refuse(label_file,
           strf("has {}, but {} has {}", count_of(labels.size(0), "label"),
                printable(image_file.filename().native()), count_of(images.size(0), "image")));
  }
  return {image_file, images.dim() == 3 ? images.unsqueeze(1) : images.permute({0, 3, 1, 2}),
          labels};
}

}  // namespace

at::Tensor read_idx(const fs::path& file) {
  MaybeGzipped input(file);
  const std::vector<std::int64_t> shape = read_shape(input, file);
  const std::string shape_text = c10::str(at::IntArrayRef(shape));
  std::uint64_t size = 1;
  for (const std::int64_t extent : shape) {
    if (__builtin_mul_overflow(size, extent, &size)) {
      refuse(file, "is damaged: its header declares the impossible shape " + shape_text);
    }
  }
  if (size == 0) refuse(file, "holds no samples: its shape is " + shape_text);

  // Asking for one byte too many is also what makes zlib verify its trailer.
  const auto bytes = std::make_shared<Bytes>(input.read(size + 1));
  if (bytes->size() > size)
    refuse(file, "holds more data than its header declares; fetch it again");
  if (bytes->size() < size) {
    refuse(file, strf("is truncated: its shape {} needs {} bytes, but it holds {}; fetch it again",
                      shape_text, size, bytes->size()));
  }
  input.expect_clean_end();
  return at::from_blob(bytes->data(), shape, [bytes](void*) {}, at::kByte);
}

DataSplits load_idx_folder(const fs::path& folder) {
  const Split train = read_split(folder, {"train"});
  const Split test = read_split(folder, {"t10k", "test"});
  if (train.images.sizes().slice(1) != test.images.sizes().slice(1)) {
    refuse(test.image_file,
           c10::str("has images of the shape ", test.images.sizes().slice(1),
                    ", but the training images are ", train.images.sizes().slice(1)));
  }
  return {{train.images, train.labels},
          {test.images, test.labels},
          std::max(train.classes(), test.classes())};
}

}  // namespace dtrain
