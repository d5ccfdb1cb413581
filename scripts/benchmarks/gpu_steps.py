"""The built-in worker's step on one GPU, beside PyTorch's. scripts/check-gpu runs this."""

from __future__ import annotations

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

from harness import DTRAIN, SMOKE

from benchmarks.measure import Row
from benchmarks.training import RUN, step_time

BATCHES = {"convnet": 128, "resnet18": 512, "gpt": 64}


def worker(name: str, steps: int, text: Path, graph: bool) -> list[str]:
    """As the peer: AdamW and bf16. Unlike the peer, it gathers its batches and saves its state."""
    shape = ["data={train_samples: 65536, test_samples: 16}", f"model.name={name}"]
    if name == "gpt":
        shape = [
            f"data={{format: tokens, path: {text}, context: 256, test_share: 0.001}}",
            "model={name: gpt, width: 384, depth: 6, heads: 6}",
        ]
    return [
        str(DTRAIN),
        "launch",
        f"--run-dir={RUN}",
        str(SMOKE),
        *shape,
        "optimizer={name: adamw, momentum: 0, lr: 0.001}",
        f"train={{epochs: null, max_steps: {steps}, log_every: {steps // 4}, drop_last: true}}",
        f"train={{batch_size: {BATCHES[name]}, precision: bf16, cuda_graph: {graph}}}",
        "eval.every_epochs=1e6",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("models", nargs="*", default=list(BATCHES))
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        text = Path(folder) / "text.txt"
        text.write_bytes(bytes(range(256)) * 20_000)
        own = {
            (name, graph): step_time(worker(name, given.steps, text, graph))
            for name in given.models
            for graph in (False, True)
        }
    script = Path(__file__).with_name("torch_gpu_steps.py")
    models = [f"{name}:{BATCHES[name]}" for name in given.models]
    print("| Work | dtrain | Beside | Ratio | Target |\n|---|---|---|---|---|")
    command = [sys.executable, str(script), str(given.steps), *models]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as peer:
        for name, way, theirs in map(json.loads, peer.stdout or []):
            for graph, ours in ((False, "eager"), (True, "as a graph")):
                work = f"C++ `{name}` step, {ours}, beside PyTorch, {way}"
                print(Row(work, "ms", None, [own[name, graph]], [theirs]), flush=True)
    sys.exit(peer.returncode)


main()
