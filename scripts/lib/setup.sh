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

# Makes a conda environment: create_environment PREFIX PACKAGE...
create_environment() {
  local rattler=$root/.cache/rattler
  if [[ ! -f $rattler/.installed ]]; then
    command -v python3 >/dev/null || die "found no python3; install Python 3.9 or later and run this again"
    { python3 -m venv --clear "$rattler" && "$rattler/bin/python" -m pip install --quiet 'py-rattler>=0.15,<0.31'; } >&2 ||
      die "could not install py-rattler; python3 needs its venv module (python3-venv on Debian), and pip an index"
    touch "$rattler/.installed"
  fi
  "$rattler/bin/python" "$root/scripts/lib/create_environment.py" "$@" >&2 || die "could not install ${*:2}"
}

# Makes .deps/ match environment.yml. The stamp is written last, so an interrupted install is
# redone. It includes the prefix, because a conda environment does not survive being moved.
install_deps() {
  local stamp=$deps/.dtrain-stamp wanted packages
  wanted=$(cat "$root/environment.yml" && echo "# prefix: $deps")
  if [[ -f $stamp && $(<"$stamp") == "$wanted" ]]; then return 0; fi

  mapfile -t packages < <(sed -n '/^dependencies:/,$s/^  - \([^#]*[^# ]\).*/\1/p' "$root/environment.yml")
  rm -rf "$deps" "$build/CMakeCache.txt" "$build/build.ninja"
  if command -v python3 >/dev/null; then say "installing dependencies into .deps/ (about 800 MB to download, once)"; fi
  create_environment "$deps" "${packages[@]}"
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

# These are too heavy for .deps/, so pip installs them into a virtual environment on top of it.
# With DTRAIN_TEST_NEWEST=1 it takes their latest releases, and not those that are pinned.
frameworks=$root/.cache/frameworks${DTRAIN_TEST_NEWEST:+-newest}
install_frameworks() {
  "$deps/bin/python" -m venv --system-site-packages "$frameworks"
  "$frameworks/bin/python" -m pip install --quiet ${DTRAIN_TEST_NEWEST:+--upgrade} \
    --requirement <(sed "${DTRAIN_TEST_NEWEST:+s/==.*//}" "$root/tests/frameworks.txt") >&2
}

# Transformers and Accelerate import these wherever they find them, which would slow every other test.
models=$frameworks-models
install_models() {
  local site='import sysconfig; print(sysconfig.get_path("purelib"))'
  install_frameworks
  "$deps/bin/python" -m venv --system-site-packages "$models"
  "$frameworks/bin/python" -c "$site" >"$("$models/bin/python" -c "$site")/frameworks.pth"
  "$models/bin/python" -m pip install --quiet ${DTRAIN_TEST_NEWEST:+--upgrade} \
    --requirement <(sed "${DTRAIN_TEST_NEWEST:+s/==.*//}" "$root/tests/models.txt") >&2
}

fetch_language_model() {
  "$frameworks/bin/python" - "$root/.cache/distilgpt2" <<'EOF'
import sys
from huggingface_hub import snapshot_download

files = ["config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"]
snapshot_download("distilbert/distilgpt2", local_dir=sys.argv[1], allow_patterns=files)
EOF
}

# Runs a command, and notes its time in $timings: timed NAME COMMAND...
timings=()
timed() {
  local began=$SECONDS
  "${@:2}"
  timings+=("$(printf '%5d s  %s' $((SECONDS - began)) "$1")")
}
say_timings() { printf '%s\n' "${timings[@]}" "$(printf '%5d s  in all' "$SECONDS")" >&2; }

# The tests of several nodes use these, and are skipped aloud without them.
install_system_packages() {
  local packages=(openssh-server openssh-client nftables iproute2 openmpi-bin python3-venv "$@")
  if ((EUID == 0)) && command -v apt-get >/dev/null && ! dpkg --status "${packages[@]}" &>/dev/null; then
    apt-get update --quiet
    DEBIAN_FRONTEND=noninteractive apt-get install --quiet --yes --no-install-recommends "${packages[@]}"
  fi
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
