"""A sound job that saves with torch.save. Each argument names a thing that it is to get wrong."""

import copy
import os
import random
import sys

import numpy as np
import torch
import torch.distributed as dist
from torch import nn

FAULTS = set(sys.argv[1:])
RANK, RANKS = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
FILE, EVERY = f"own-{RANK}.pt", 1 if "saves often" in FAULTS else 4

dist.init_process_group("gloo")
for seed in (torch.manual_seed, random.seed, np.random.seed):
    seed(RANK)
rows = torch.randn(64, 4)
net = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(0.2), nn.Linear(8, 1))
model = nn.parallel.DistributedDataParallel(net)
average = copy.deepcopy(net)
optimizer = torch.optim.Adam(model.parameters(), 0.01)
scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 / (1 + step))
step, place, weight = 0, 0, 1.0
if os.path.exists(FILE) and "never loads" not in FAULTS:
    saved = torch.load(FILE, weights_only=False)
    step = saved["step"]
    if "buffers" in FAULTS:
        net.load_state_dict({k: v for k, v in saved["net"].items() if "running" not in k}, False)
    loaders = {
        "weights": lambda: "buffers" in FAULTS or net.load_state_dict(saved["net"]),
        "average": lambda: average.load_state_dict(saved["average"]),
        "optimizer": lambda: optimizer.load_state_dict(saved["optimizer"]),
        "scheduler": lambda: scheduler.load_state_dict(saved["scheduler"]),
        "torch": lambda: torch.set_rng_state(saved["torch"]),
        "numpy": lambda: np.random.set_state(saved["numpy"]),
        "python": lambda: random.setstate(saved["python"]),
        "place": lambda: globals().update(place=saved["place"]),
        "variable": lambda: globals().update(weight=saved["weight"]),
    }
    for name, load in loaders.items():
        if name not in FAULTS and f"{name} of rank {RANK}" not in FAULTS:
            load()
while step < 40:
    step, place, weight = step + 1, (place + 4) % 60, weight * 0.9
    x = rows[place : place + 4] + random.random() + np.random.rand()
    loss = (model(x) - 1).square().mean() * weight
    optimizer.zero_grad()
    (loss * (1 + ("kernels" in FAULTS) * random.SystemRandom().random() / 1e4)).backward()
    optimizer.step()
    scheduler.step()
    for slow, fast in zip(average.parameters(), net.parameters()):
        slow.data.lerp_(fast.data, 0.1)
    if step % EVERY == 0:
        objects = {"net": net, "average": average, "optimizer": optimizer, "scheduler": scheduler}
        state = {name: one.state_dict() for name, one in objects.items()}
        state.update(torch=torch.get_rng_state(), numpy=np.random.get_state())
        state.update(python=random.getstate(), step=step, place=place, weight=weight)
        torch.save(state, FILE)
dist.destroy_process_group()
