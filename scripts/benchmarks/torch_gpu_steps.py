"""The peer of the built-in worker on one GPU: PyTorch's step, eager, compiled and as a CUDA graph.

It prints each model's milliseconds in each way, as JSON. The batch is already on the GPU.
"""

from __future__ import annotations

import argparse
import json
import sys
import time
from collections.abc import Callable
from pathlib import Path

import torch
from torch import nn

sys.path.insert(0, str(Path(__file__).resolve().parents[2] / "tests" / "e2e"))
from reference import Gpt, make_model, make_resnet18

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
Step = Callable[[], object]


def make_step(name: str, batch: int, way: str) -> Step:
    if name == "gpt":
        model = Gpt(256, 256, width=384, depth=6, heads=6)
        inputs, targets = torch.randint(256, (2, batch, 256), device=DEVICE)
    else:
        model = make_resnet18(1, 10) if name == "resnet18" else make_model(name, 28, 10)
        inputs = torch.rand(batch, 1, 28, 28, device=DEVICE)
        targets = torch.randint(10, (batch,), device=DEVICE)
    model = model.to(DEVICE, memory_format=torch.channels_last)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True, capturable=way == "graphs")

    def loss_of(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        with torch.autocast(DEVICE, torch.bfloat16, cache_enabled=way != "graphs"):
            return nn.functional.cross_entropy(model(x).flatten(0, -2), y.flatten())

    forward = torch.compile(loss_of, dynamic=False) if way == "compiled" else loss_of

    def step() -> None:
        optimizer.zero_grad()
        forward(inputs, targets).backward()
        optimizer.step()

    return captured(step) if way == "graphs" else step


def captured(step: Step) -> Step:
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        for _ in range(3):
            step()
    with torch.cuda.graph(graph, stream=stream):
        step()
    return lambda: (graph.replay(), step)  # `step` keeps the graph's tensors alive


def milliseconds(step: Step, steps: int) -> float:
    moments = []
    for _ in range(2):  # the first half warms up
        for _ in range(steps // 2):
            step()
        getattr(torch, DEVICE).synchronize()
        moments.append(time.perf_counter())
    return 1000 * (moments[1] - moments[0]) / (steps // 2)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("steps", type=int)
    parser.add_argument("models", nargs="+", metavar="MODEL:BATCH")
    given = parser.parse_args()
    torch.backends.cudnn.benchmark = True
    for name, batch in (model.split(":") for model in given.models):
        for way in ["eager", "compiled", "graphs"] if DEVICE == "cuda" else ["eager"]:
            taken = milliseconds(make_step(name, int(batch), way), given.steps)
            print(json.dumps([name, way, taken]), flush=True)


main()
