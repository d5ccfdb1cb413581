"""The peer of the built-in gpt: a tuned PyTorch DDP script with the sizes of configs/gpt.yaml."""

from __future__ import annotations

import argparse
import json
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

sys.path.insert(0, str(Path(__file__).resolve().parents[2] / "tests" / "e2e"))
from reference import Gpt

BATCH, CONTEXT = 16, 128


class WithLoss(nn.Module):
    """The compiler gets the loss too."""

    def __init__(self) -> None:
        super().__init__()
        self.gpt = Gpt(256, CONTEXT, width=128, depth=4, heads=4)

    def forward(self, windows: torch.Tensor) -> torch.Tensor:
        scores = self.gpt(windows[:, :-1])
        return nn.functional.cross_entropy(scores.flatten(0, 1), windows[:, 1:].flatten())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("run_dir", type=Path)
    parser.add_argument("steps", type=int)
    parser.add_argument("--compile", action="store_true")
    options = parser.parse_args()
    dist.init_process_group("gloo")
    options.run_dir.mkdir(exist_ok=True)
    text = torch.frombuffer(bytearray(options.text.read_bytes()), dtype=torch.uint8)
    windows = text.unfold(0, CONTEXT + 1, CONTEXT)
    net = WithLoss()
    if options.compile:
        net.compile()
    model = nn.parallel.DistributedDataParallel(net, gradient_as_bucket_view=True)
    optimizer = torch.optim.AdamW(net.parameters(), 2e-3, weight_decay=0.1, fused=True)
    for step in range(1, options.steps + 1):
        rows = torch.randint(len(windows), (BATCH // dist.get_world_size(),))
        optimizer.zero_grad()
        model(windows[rows].long()).backward()
        nn.utils.clip_grad_norm_(net.parameters(), 1, foreach=True)
        optimizer.step()
        if dist.get_rank() == 0 and (step == 1 or step % 10 == 0):
            with (options.run_dir / "metrics.jsonl").open("a") as file:
                print(json.dumps({"time": time.time(), "split": "train", "step": step}), file=file)
    dist.destroy_process_group()


main()
