"""An ordinary DDP script. After its first step, rank 1 writes its pid to the file that is named."""

import itertools
import os
import sys
from pathlib import Path

import torch
from torch import nn

torch.distributed.init_process_group("gloo")
layers = [nn.Linear(784, 512), nn.ReLU(), nn.Linear(512, 256), nn.ReLU(), nn.Linear(256, 10)]
model = nn.parallel.DistributedDataParallel(nn.Sequential(*layers))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
for step in itertools.count():
    optimizer.zero_grad()
    nn.functional.cross_entropy(model(torch.rand(64, 784)), torch.randint(10, (64,))).backward()
    optimizer.step()
    if step == 0 and torch.distributed.get_rank() == 1:
        Path(sys.argv[1]).write_text(f"{os.getpid()}\n")
