# shellcheck shell=bash
# Shared by the scripts: where things are, and how .deps/ is made.

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/../.." && pwd)
deps=$root/.deps
build=$root/build

say() { printf '%s: %s\n' "scripts/${0##*/}" "$*" >&2; }
die() {
  say "$*"
  exit 1
}

find_conda() {
  local candidate
  for candidate in micromamba mamba conda "${MAMBA_EXE:-}" "${CONDA_EXE:-}"; do
    if [[ -n $candidate ]] && command -v "$candidate"; then return 0; fi
  done
  return 1
}

# Makes .deps/ match environment.yml. The stamp is written last, so an interrupted install is
# redone. It includes the prefix, because a conda environment does not survive being moved.
install_deps() {
  local stamp=$deps/.dtrain-stamp wanted conda
  wanted=$(cat "$root/environment.yml" && echo "# prefix: $deps")
  if [[ -f $stamp && $(<"$stamp") == "$wanted" ]]; then return 0; fi

  conda=$(find_conda) ||
    die "found no micromamba, mamba or conda; install one (https://mamba.readthedocs.io) and run this again"
  say "installing dependencies into .deps/ with ${conda##*/} (about 800 MB to download, once)"
  rm -rf "$deps" "$build/CMakeCache.txt" "$build/build.ninja"
  if [[ ${conda##*/} == micromamba ]]; then
    "$conda" create --yes --quiet --prefix "$deps" --file "$root/environment.yml" >&2
  else
    CONDA_ALWAYS_YES=true MAMBA_ALWAYS_YES=true \
      "$conda" env create --quiet --prefix "$deps" --file "$root/environment.yml" >&2
  fi || die "${conda##*/} could not create .deps/; its reason is above"
  printf '%s\n' "$wanted" >"$stamp"
}

# Lets an environment's Python import the package from this checkout: link_package PREFIX
link_package() {
  ln --symbolic --force --relative "$build/lib/libdtrain.so" "$root/python/dtrain/libdtrain.so"
  ln --symbolic --force --no-target-directory "$root/python/dtrain" \
    "$("$1/bin/python" -S -c 'import sysconfig; print(sysconfig.get_path("purelib"))')/dtrain"
}

# A compiler that has LibTorch's headers open takes about 2 GiB.
build_jobs() {
  local cores by_memory
  cores=$(OMP_NUM_THREADS='' nproc)
  by_memory=$(awk '/^MemAvailable/ { print int($2 / 2097152) }' /proc/meminfo)
  ((by_memory >= 1)) || by_memory=1
  echo "${CMAKE_BUILD_PARALLEL_LEVEL:-$((cores < by_memory ? cores : by_memory))}"
}

# A further conda environment: create_environment PREFIX PACKAGE...
create_environment() {
  local conda
  conda=$(find_conda) || die "found no micromamba, mamba or conda"
  "$conda" create --yes --quiet --override-channels --channel conda-forge --prefix "$@" >&2 ||
    die "${conda##*/} could not install ${*:2}"
}

# These are too heavy for .deps/, so pip installs them into a virtual environment on top of it.
frameworks=$root/.cache/frameworks
install_frameworks() {
  "$deps/bin/python" -m venv --system-site-packages "$frameworks"
  "$frameworks/bin/python" -m pip install --quiet accelerate lightning pyarrow torchdata transformers >&2
}

# Builds targets with Clang's sanitizers and without LibTorch, into $sanitized.
sanitized=$root/build-sanitized
build_sanitized() {
  install_deps
  export PATH=$deps/bin:$PATH
  cmake -S "$root" -B "$sanitized" -G Ninja --log-level=WARNING -DCMAKE_CXX_COMPILER="$deps/bin/clang++" \
    -DCMAKE_BUILD_TYPE=Debug -DCMAKE_CXX_FLAGS_DEBUG=-gline-tables-only -DCMAKE_PREFIX_PATH="$deps" \
    -DDTRAIN_SANITIZE=ON -DDTRAIN_BUILD_WORKER=OFF >&2
  cmake --build "$sanitized" --parallel "$(build_jobs)" --target "$@" >&2
}
