# rattler-build build --recipe packaging/conda --channel conda-forge
package:
  name: dtrain
  version: 0.1.0

source:
  path: ../..

build:
  script:
    - cmake -S . -B conda-build -G Ninja -DCMAKE_PREFIX_PATH="$PREFIX" -DCMAKE_INSTALL_PREFIX="$PREFIX" -DDTRAIN_BUILD_TESTS=OFF
    - cmake --build conda-build --parallel "$CPU_COUNT"
    - cmake --install conda-build

requirements:
  build:
    - cxx-compiler
    - sysroot_${{ target_platform }} =2.28
    - cmake >=3.25
    - ninja
  host:
    - libtorch =2.14.1 cpu*
    - libboost-devel >=1.88
    - yaml-cpp-static >=0.8
    - cli11
    - nlohmann_json
    - zlib
    - libopenssl-static
    - libpng
    - libjpeg-turbo
    - libtiff
    - libwebp-base
  run:
    - libstdcxx
  ignore_run_exports:
    from_package:
      - libboost-devel

tests:
  - script:
      - dtrain launch --nproc-per-node 2 "$PREFIX/share/dtrain/configs/smoke.yaml"

about:
  summary: A launcher, supervisor and C++ training library for distributed PyTorch
  license: MIT
  license_file: LICENSE
