#include "launcher/output/log_file.h"

#include <fcntl.h>

#include "dtrain/text.h"

namespace dtrain::launch {

void LogFile::write(std::string_view bytes) {
  if (path_.empty()) return;
  try {
    write_or_throw(bytes);
  } catch (const std::system_error& error) {
    // Going on later would leave a silent hole in the middle.
    if (on_error_) {
      std::exchange(on_error_, nullptr)(
          strf("cannot write {} ({}); the job goes on, but the rest of this log is lost",
               printable(path_.native()), error.code().message()));
    }
    path_.clear();
    file_.reset();
  }
}

void LogFile::write_or_throw(std::string_view bytes) {
  if (limit_ && size_ > *limit_) {
    fs::rename(path_, path_.native() + ".1");
    file_.reset();
    size_ = 0;
  }
  if (!file_) {
    fs::create_directories(path_.parent_path());
    file_ = open_file(path_, O_WRONLY | O_CREAT | O_APPEND);
  }
  if (const auto error = write_all(file_.get(), bytes)) throw std::system_error(error);
  size_ += bytes.size();
}

}  // namespace dtrain::launch
