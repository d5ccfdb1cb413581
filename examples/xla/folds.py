"""Cross-validation with its k folds side by side: each rank trains a model of its own.

    dtrain launch --nproc-per-node 3 examples/xla/folds.py

There are as many folds as ranks. On a TPU, give --nproc-per-node auto.
"""

from __future__ import annotations

import spirals
import torch
import torch.distributed as dist
import torch_xla

STEPS, BATCH = 120, 96


def train_fold(_index: int) -> None:
    # The folds share no gradients. This group only numbers them and brings their scores together.
    dist.init_process_group("gloo")
    fold, folds = dist.get_rank(), dist.get_world_size()
    if folds < 2:
        raise SystemExit("cross-validation needs two ranks or more; give --nproc-per-node")
    samples = torch.arange(len(spirals.LABELS))
    held_out, own = samples[samples % folds == fold], samples[samples % folds != fold]
    device = torch_xla.device()
    model = spirals.MODEL.to(device)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    for _ in range(STEPS):
        indices = own[torch.randint(len(own), (BATCH,))]
        points, labels = spirals.POINTS[indices].to(device), spirals.LABELS[indices].to(device)
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(points), labels).backward()
        optimizer.step()
        torch_xla.sync()

    scores = torch.zeros(folds)
    scores[fold] = spirals.accuracy(model, held_out, device)
    dist.all_reduce(scores)
    if fold == 0:
        print(f"{folds} folds: accuracy {scores.mean():.3f} +- {scores.std():.3f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    torch_xla.launch(train_fold)
