"""What is different about XLA's tensors, whose operations wait in a graph until the step ends."""

from __future__ import annotations

import os
import sys
from typing import Any

from dtrain import _private


def running() -> Any:
    """torch_xla if the program has used one of its devices, and else None."""
    xla = sys.modules.get("torch_xla")
    return xla if xla is not None and _private.xla_is_running(xla)() else None


def has_spawned() -> bool:
    """Whether torch_xla has started more processes on this node than the launcher knows of."""
    counts = (
        os.environ.get(name, "1") for name in ("PJRT_LOCAL_PROCESS_COUNT", "LOCAL_WORLD_SIZE")
    )
    return int(next(counts)) > int(next(counts))


def end_step() -> None:
    """Runs what is waiting. It leaves the generator alone, so it changes nothing after a `sync`.

    Reading a tensor that waits would compile a graph for it alone. Every step must end this way,
    with a snapshot or without, since where a graph is cut decides how its results are rounded.
    """
    if xla := running():
        seed = xla.core.xla_model.get_rng_state()
        xla.sync(reset_scope=False)
        xla.core.xla_model.set_rng_state(seed)


def shard_like(tensor: Any, model: Any) -> Any:
    """Under SPMD a new tensor would be whole on every device."""
    xla = running()
    if tensor.shape == model.shape and _private.xla_sharding_spec(xla)(model):
        _private.xla_mark_sharding(xla)(tensor, _private.xla_sharding(xla)(model))
    return tensor


class Arrival:
    """Tells whether a tensor has been computed, as a CUDA event would."""

    def __init__(self, tensor: Any) -> None:
        self._tensor = tensor

    def query(self) -> bool:
        return not _private.xla_are_pending(running())([self._tensor])[0]

    def synchronize(self) -> None:
        """Reading the tensor computes it."""
