"""The peer of the built-in worker: an ordinary PyTorch DDP script on Fashion-MNIST or .npy files.

It logs its steps as dtrain does, in metrics.jsonl, and resumes from its own checkpoint.
"""

from __future__ import annotations

import argparse
import json
import os
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

sys.path.insert(0, str(Path(__file__).resolve().parents[2] / "tests" / "e2e"))
from reference import make_model, make_resnet18, read_split


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("data", type=Path)
    parser.add_argument("run_dir", type=Path)
    parser.add_argument("steps", type=int)
    parser.add_argument("--tuned", action="store_true")
    parser.add_argument("--recipe", action="store_true", help="as configs/fashion_mnist.yaml")
    parser.add_argument("--batch-size", type=int, default=128)
    parser.add_argument("--log-every", type=int, default=50)
    parser.add_argument("--checkpoint-every", type=int, default=0)
    return parser.parse_args()


def load(folder: Path, split: str) -> tuple[torch.Tensor, torch.Tensor]:
    if not (folder / "train_images.npy").exists():
        images, labels = read_split(folder, split)
        return images, labels
    import numpy as np

    arrays = [
        torch.tensor(np.load(folder / f"{split}_{name}.npy")) for name in ("images", "labels")
    ]
    return arrays[0] / 255, arrays[1]


def log(run_dir: Path, **figures: object) -> None:
    if dist.get_rank() == 0:
        with (run_dir / "metrics.jsonl").open("a") as file:
            print(json.dumps({"time": time.time(), **figures}), file=file)


def accuracy(model: nn.Module, images: torch.Tensor, labels: torch.Tensor) -> float:
    correct = torch.zeros(())
    with torch.no_grad():
        for rows in torch.arange(dist.get_rank(), len(labels), dist.get_world_size()).split(64):
            correct += (model.eval()(images[rows]).argmax(1) == labels[rows]).sum()
    model.train()
    dist.all_reduce(correct)
    return float(correct / len(labels))


def main() -> None:
    options = parse_arguments()
    dist.init_process_group("gloo")
    rank, ranks = dist.get_rank(), dist.get_world_size()
    options.run_dir.mkdir(exist_ok=True)
    (options.run_dir / f"pid{rank}").write_text(str(os.getpid()))
    images, labels = load(options.data, "train")
    test = load(options.data, "test") if options.recipe else None
    torch.manual_seed(543)
    net = make_resnet18(3, 10) if options.model == "resnet18" else make_model(options.model, 28, 10)
    if options.tuned:
        net = net.to(memory_format=torch.channels_last)
    model = nn.parallel.DistributedDataParallel(
        net, gradient_as_bucket_view=options.tuned, forward_sync_buffers=not options.tuned
    )
    rate = 0.08 if options.recipe else 0.01
    optimizer = torch.optim.SGD(
        net.parameters(), rate, 0.9, 0, 1e-4, True, fused=options.tuned or None
    )

    checkpoint, first = options.run_dir / "checkpoint.pt", 0
    if checkpoint.exists():
        first, weights, state = torch.load(checkpoint)
        net.load_state_dict(weights)
        optimizer.load_state_dict(state)

    per_epoch = -(-len(labels) // options.batch_size)
    for step in range(first, options.steps):
        if step == first or step % per_epoch == 0:
            order = torch.Generator().manual_seed(543 + step // per_epoch)
            batches = torch.randperm(len(labels), generator=order).split(options.batch_size)
        if options.recipe:
            warmup = per_epoch // 2
            factor = min((step + 1) / warmup, (options.steps - step) / (options.steps - warmup))
            optimizer.param_groups[0]["lr"] = rate * factor
        rows = batches[step % per_epoch][rank::ranks]
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(images.index_select(0, rows)), labels[rows]).backward()
        optimizer.step()
        done = step + 1
        if done % options.log_every == 0 or done == 1:
            log(options.run_dir, split="train", step=done)
        if test and done % per_epoch == 0:
            log(options.run_dir, split="test", step=done, accuracy=accuracy(net, *test))
        if options.checkpoint_every and done % options.checkpoint_every == 0 and rank == 0:
            torch.save((done, net.state_dict(), optimizer.state_dict()), f"{checkpoint}.partial")
            os.replace(f"{checkpoint}.partial", checkpoint)
    dist.barrier()
    dist.destroy_process_group()


main()
