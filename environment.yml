# Everything that builds, tests and lints dtrain. scripts/build installs it into .deps/.
name: dtrain
channels:
  - conda-forge
  - nodefaults
dependencies:
  # Toolchain
  - cxx-compiler
  - sysroot_linux-64 =2.28  # the oldest glibc that what is built runs on: that of RHEL 8
  - cmake >=3.25
  - ninja
  # Launcher and rendezvous. All are linked statically, so that `dtrain` needs only glibc.
  - libboost-devel >=1.88
  - yaml-cpp-static >=0.8
  - cli11
  - nlohmann_json
  - zlib
  - libopenssl-static
  # Worker
  - python =3.13
  - pip
  - pytorch-cpu =2.14.1
  - libpng
  - libjpeg-turbo
  - libtiff
  - libwebp-base
  # Tests and benchmarks
  - etcd
  - gtest
  - gmock
  - pytest
  - pytest-timeout
  - pytest-xdist
  - numpy
  - pillow
  - jsonschema
  - loguru
  - psutil
  - pyyaml
  - safetensors
  - pytorch-ignite
  # Lint and libFuzzer
  - clang-tools =22
  - clangxx =22
  - compiler-rt =22
  - shellcheck
  - ruff
  - mypy
