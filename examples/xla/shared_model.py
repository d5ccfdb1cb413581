"""One model, built once before the ranks start and trained on all of their devices.

    dtrain launch --nproc-per-node 2 --preload spirals examples/xla/shared_model.py

With --preload, the ranks are forked from the process that has imported `spirals`, so a node holds
its model once and not once for each chip. On a TPU, give --nproc-per-node auto.
"""

from __future__ import annotations

import dtrain
import spirals
import torch
import torch.distributed as dist
import torch_xla
import torch_xla.core.xla_model as xm
import torch_xla.runtime as xr

STEPS, BATCH = 120, 96


def average_gradients(optimizer: torch.optim.Optimizer) -> None:
    if xr.device_type() != "CPU":
        xm.reduce_gradients(optimizer)
        return
    # XLA's CPU runtime has no collectives between processes, so Gloo does the sum.
    torch_xla.sync()
    for parameter in optimizer.param_groups[0]["params"]:
        gradient = parameter.grad.cpu()
        dist.all_reduce(gradient)
        parameter.grad.copy_(gradient / dist.get_world_size())


def train(_index: int) -> None:
    dist.init_process_group("gloo")
    device = torch_xla.device()
    torch_xla.manual_seed(dist.get_rank())
    model = spirals.MODEL.to(device)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    sampler = dtrain.ShardedSampler(spirals.POINTS, BATCH)
    checkpoints = dtrain.Checkpointer({"model": model, "optimizer": optimizer, "data": sampler})
    batches = (indices for _ in range(STEPS) for indices in sampler)
    for _ in checkpoints.steps(STEPS):
        indices = next(batches)
        points, labels = spirals.POINTS[indices].to(device), spirals.LABELS[indices].to(device)
        optimizer.zero_grad()
        loss = torch.nn.functional.cross_entropy(model(points), labels)
        loss.backward()
        average_gradients(optimizer)
        optimizer.step()
        dtrain.log(loss=loss)
    accuracy = spirals.accuracy(model, torch.arange(len(spirals.LABELS)), device)
    print(f"rank {dist.get_rank()}: accuracy {accuracy:.3f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    torch_xla.launch(train)
