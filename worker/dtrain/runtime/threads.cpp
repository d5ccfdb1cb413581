#include "dtrain/runtime/threads.h"

#include <dlfcn.h>

#include <ATen/Parallel.h>

namespace dtrain::detail {
namespace {

template <class Result>
void call_openmp(const char* name, int argument) {
  if (void* const function = ::dlsym(RTLD_DEFAULT, name))
    reinterpret_cast<Result (*)(int)>(function)(argument);
}

}  // namespace

OneThread::OneThread() : before_(at::get_num_threads()) {
  call_openmp<void>("omp_set_num_threads", 1);
}
OneThread::~OneThread() { call_openmp<void>("omp_set_num_threads", before_); }

void release_operator_threads() {
  constexpr int kSoft = 1;
  call_openmp<int>("omp_pause_resource_all", kSoft);
}

}  // namespace dtrain::detail
