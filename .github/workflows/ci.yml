name: ci
on: [push, pull_request]
permissions:
  contents: read
# The tests of several hosts make network namespaces, which needs root.
jobs:
  check:
    runs-on: ubuntu-latest
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
      - run: sudo env "PATH=$PATH" CI=true .ci/run
  test-all:
    runs-on: ubuntu-latest
    timeout-minutes: 45
    strategy:
      fail-fast: false
      matrix:
        stage: [slow, newest, oldest, libraries, horovod, jax, trackers, xla, old-pytorch, new-pytorch, mirror, tensorboard, install, sanitizers]
    steps:
      - uses: actions/checkout@v4
      - run: sudo env "PATH=$PATH" CI=true scripts/test-all ${{ matrix.stage }}
