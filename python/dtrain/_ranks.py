"""This rank's place in the job, and the one message by which the ranks find each other."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Callable
from typing import Any

import torch.distributed as dist

from dtrain import _private
from dtrain._errors import CheckpointError
from dtrain.capture import xla


def _has_group() -> bool:
    """XLA numbers its ranks by their chips, in an order that is not the launcher's."""
    if not dist.is_available() or not dist.is_initialized():
        return False
    is_launched = "torch_xla" in sys.modules and "RANK" in os.environ and not xla.has_spawned()
    return not (is_launched and dist.get_backend() == "xla")


def place_in_job() -> tuple[int, int]:
    """The rank and the rank count, also before the program has made its process group."""
    if _has_group():
        return dist.get_rank(), dist.get_world_size()
    return int(os.environ.get("RANK", "0")), int(os.environ.get("WORLD_SIZE", "1"))


def timeout_seconds() -> float:
    """One rank may keep the others waiting for as long as in the program's own group."""
    timeouts = []
    for device in _private.device_types(dist.group.WORLD) if _has_group() else ():
        # Not every back end has options.
        with contextlib.suppress(CheckpointError):
            backend = _private.backend_of_device(dist.group.WORLD)(device)
            timeouts.append(_private.backend_timeout(backend).total_seconds())
    return float(max(timeouts, default=1800))


def make_broadcast(rank: int, size: int) -> Callable[[str], str]:
    """Returns what gives all ranks a text of rank 0's, once. It uses the store and no group."""
    if xla.has_spawned():
        raise CheckpointError(
            "torch_xla has started this process, so the launcher cannot keep its state; give "
            "each chip a rank, with dtrain launch --nproc-per-node auto"
        )
    if size == 1:
        return str
    store: Any
    if _has_group():
        store = _private.default_store(dist)()
    elif "torch_xla" in sys.modules or "horovod" in sys.modules:
        store, *_ = next(dist.rendezvous("env://", rank, size))
    else:
        raise CheckpointError(
            f"this is one of {size} ranks, and they must save together; call "
            "torch.distributed.init_process_group before the Checkpointer restores"
        )
    # torchrun keeps its store from one attempt to the next.
    prefix = f"dtrain/{os.environ.get('TORCHELASTIC_RESTART_COUNT', '0')}"
    stores = [store]

    def broadcast(text: str) -> str:
        key = f"{prefix}/root/{stores[0].add(f'{prefix}/sessions/{rank}', 1)}"
        if rank > 0:
            return str(stores.pop().get(key).decode())
        stores[0].set(key, text)
        # Rank 0 may host a store that only this function refers to.
        if _has_group():
            stores.pop()
        return text

    return broadcast
