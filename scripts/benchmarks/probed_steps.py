"""Prints the milliseconds of a DDP step, and those of them that are the probe's and its checks'.

Steps vary by far more than the probe costs, so that is timed where it is spent: in its hooks, and
as the CPU time of its thread. The first steps count too, since most checks come early.
"""

import collections
import sys
import threading
import time
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

WIDTH, BATCH, STEPS = 384, int(sys.argv[1]), int(sys.argv[2])
seconds: dict[str, float] = collections.defaultdict(float)


def timed(function: Callable[..., Any], *accounts: str) -> Callable[..., None]:
    def call(*arguments: object) -> None:
        start = time.perf_counter()
        function(*arguments)
        spent = time.perf_counter() - start
        for account in accounts:
            seconds[account] += spent

    return call


def seconds_in_thread() -> float:
    """The probe's is the one that Python runs without the threading module's knowing."""
    known = {thread.ident for thread in threading.enumerate()}
    return time.clock_gettime(time.pthread_getcpuclockid(*sys._current_frames().keys() - known))


def time_the_probe() -> None:
    optimizers, batches = sys.modules["torch.optim.optimizer"], sys.modules["_dtrain.probe.batches"]
    before, after = optimizers._global_optimizer_pre_hooks, optimizers._global_optimizer_post_hooks
    before.update({key: timed(hook, "probe", "checks") for key, hook in before.items()})
    after.update({key: timed(hook, "probe") for key, hook in after.items()})
    batches.seen.note = timed(batches.seen.note, "probe")
    batches.seen.on_training_batch = timed(batches.seen.on_training_batch, "checks")
    checks = sys.modules["_dtrain.probe.steps"]._counters[0].checks
    checks.after_update = timed(checks.after_update, "checks")
    checks.on_pace = timed(checks.on_pace, "checks")


torch.distributed.init_process_group("gloo")
layers = [
    nn.Linear(784, WIDTH),
    nn.ReLU(),
    nn.Linear(WIDTH, WIDTH),
    nn.ReLU(),
    nn.Linear(WIDTH, 10),
]
model = nn.parallel.DistributedDataParallel(nn.Sequential(*layers))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
torch.manual_seed(torch.distributed.get_rank())
data = STEPS // 4 * [*zip(torch.rand(4, BATCH, 784), torch.randint(10, (4, BATCH)))]
time_the_probe()
began, thread_before = time.perf_counter(), seconds_in_thread()
for images, labels in torch.utils.data.DataLoader(data, None, shuffle=True):
    optimizer.zero_grad()
    nn.functional.cross_entropy(model(images), labels).backward()
    optimizer.step()
spans = time.perf_counter() - began, seconds["probe"] + seconds_in_thread() - thread_before
if torch.distributed.get_rank() == 0:
    print(*(1000 * one / STEPS for one in (*spans, seconds["checks"])))
torch.distributed.destroy_process_group()
