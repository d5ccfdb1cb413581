"""The state of checkpoint_load.cpp, saved with torch.distributed.checkpoint.async_save.

Usage: dcp_save.py MEGABYTES SAVES. It prints the milliseconds for which a save keeps the slowest
rank from changing its state, with whichever way of staging was the quickest.
"""

from __future__ import annotations

import statistics
import sys
import time
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, ones


def make_state(megabytes: int) -> dict[str, Any]:
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    shape = (megabytes * 25 // 6, 1000)
    state = {}
    for layer in range(20):
        state[f"layer{layer}"] = torch.ones(shape)
        for moment in ("exp_avg", "exp_avg_sq"):
            state[f"layer{layer}.{moment}"] = ones(shape, device_mesh=mesh, placements=[Shard(0)])
    return state


def stall(state: dict[str, Any], saves: int, **options: Any) -> float:
    times = []
    for _ in range(saves + 1):
        for tensor in state.values():
            tensor.add_(1)
        dist.barrier()
        start = time.perf_counter()
        saving = dcp.async_save(state, **options)
        times.append(1000 * (time.perf_counter() - start))
        getattr(saving, "upload_completion", saving).result()
    slowest = torch.tensor(statistics.median(times[1:]))
    dist.all_reduce(slowest, dist.ReduceOp.MAX)
    return float(slowest)


def main() -> None:
    megabytes, saves = map(int, sys.argv[1:])
    dist.init_process_group("gloo")
    state = make_state(megabytes)
    # This stager keeps its buffers from one save to the next.
    reusing = DefaultStager(
        StagingOptions(
            use_pinned_memory=False,
            use_shared_memory=True,
            use_async_staging=False,
            use_non_blocking_copy=False,
        )
    )
    ways = [{}, {"async_stager": reusing}]
    best = min(stall(state, saves, checkpoint_id="saved", **way) for way in ways)
    if dist.get_rank() == 0:
        print(best)
    dist.destroy_process_group()


main()
