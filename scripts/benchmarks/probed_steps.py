"""Prints the milliseconds of a DDP step, and what is left of them without the probe's part.

Steps vary by far more than the probe costs, so that is timed where it is spent: in its hook, and as
the CPU time of its thread.
"""

import sys
import threading
import time

import torch
from torch import nn

STEPS = 1000
seconds_in_hook = 0.0


def timed_hook(*arguments: object) -> None:
    global seconds_in_hook  # noqa: PLW0603
    start = time.perf_counter()
    hook(*arguments)
    seconds_in_hook += time.perf_counter() - start


def seconds_in_probe() -> float:
    """Its thread is the one that Python runs without the threading module's knowing."""
    (ident,) = sys._current_frames().keys() - {thread.ident for thread in threading.enumerate()}
    return seconds_in_hook + time.clock_gettime(time.pthread_getcpuclockid(ident))


def train(steps: int) -> None:
    for _ in range(steps):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(torch.rand(64, 784)), torch.randint(10, (64,))).backward()
        optimizer.step()


torch.distributed.init_process_group("gloo")
layers = [nn.Linear(784, 384), nn.ReLU(), nn.Linear(384, 10)]
model = nn.parallel.DistributedDataParallel(nn.Sequential(*layers))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
hooks = sys.modules["torch.optim.optimizer"]._global_optimizer_post_hooks
((key, hook),) = hooks.items()
hooks[key] = timed_hook
train(10)
began, probe_before = time.perf_counter(), seconds_in_probe()
train(STEPS)
whole, probe = time.perf_counter() - began, seconds_in_probe() - probe_before
if torch.distributed.get_rank() == 0:
    print(1000 * whole / STEPS, 1000 * (whole - probe) / STEPS)
torch.distributed.destroy_process_group()
