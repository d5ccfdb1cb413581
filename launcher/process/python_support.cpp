#include "launcher/process/python_support.h"

#include "dtrain/files.h"

namespace dtrain::launch {
namespace {

constexpr char kArchive[] = {
#include "python_archive.inc"
};

}  // namespace

std::string python_archive() {
  static const MemoryFile kFile("dtrain-python", {kArchive, sizeof kArchive});
  return kFile.path();
}

bool python_archive_fits() { return may_grow_file_to(sizeof kArchive); }

}  // namespace dtrain::launch
