name: smoke
on: [push, pull_request]
permissions:
  contents: read
jobs:
  cpu-gloo:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
      - uses: mamba-org/setup-micromamba@v2
      - run: scripts/build dtrain dtrain-worker
      - run: build/bin/dtrain doctor
      - run: build/bin/dtrain launch --nproc-per-node 2 --run-dir run configs/smoke.yaml ddp.backend=gloo
      - name: It learned
        run: jq --slurp --exit-status 'map(select(.split == "test")) | last.accuracy > 0.85' run/metrics.jsonl
