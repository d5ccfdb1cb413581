name: wheel
on: [push, pull_request]
permissions:
  contents: read
jobs:
  build:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0
      - run: DTRAIN_WHEEL_DIR=$PWD/dist scripts/check-install pip
      - uses: actions/upload-artifact@v4
        with:
          name: wheel
          path: dist/*.whl
  # AlmaLinux 8 has the oldest glibc that the wheel's tag promises.
  try:
    needs: build
    runs-on: ubuntu-latest
    container: almalinux:8
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
      - uses: actions/download-artifact@v4
        with:
          name: wheel
      - run: |
          dnf install --assumeyes python3.11
          python3.11 -m venv venv
          venv/bin/pip install torch numpy dtrain-*.whl
          venv/bin/dtrain launch --nproc-per-node 2 --max-restarts 1 --run-dir run \
            examples/language_model.py --steps 20 --kill-at 10
          grep '"restarts": 1' run/summary.json
