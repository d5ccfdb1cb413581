"""Exchanges bytes among the ranks, over a Gloo group of our own or over local sockets.

So agreeing never waits for a GPU, and never mixes with the program's own collectives.
"""

from __future__ import annotations

import contextlib
import datetime
import os
import sys
from typing import Any

import torch
import torch.distributed as dist

from dtrain import _star
from dtrain._errors import CheckpointError
from dtrain.capture import xla

_SIZE_BYTES = 8
_SMALLEST_ROOM = 256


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


def _patience() -> datetime.timedelta:
    """One rank may keep the others waiting here for as long as in the program's own group."""
    timeouts = [dist.default_pg_timeout]
    for device in dist.group.WORLD._device_types if _has_group() else ():
        with contextlib.suppress(AttributeError):
            timeouts.append(dist.group.WORLD._get_backend(device).options._timeout)
    longest: datetime.timedelta = max(timeouts)
    return longest


def _group_from_store(rank: int, size: int) -> Any:
    """For a program whose own collectives are another runtime's. PyTorch keeps no record of it."""
    store, *_ = next(dist.rendezvous("env://", rank, size))
    number = store.add(f"dtrain/checkpointers/{rank}", 1)
    return dist.ProcessGroupGloo(
        dist.PrefixStore(f"dtrain/checkpointer_{number}", store), rank, size, _patience()
    )


def _tensor_over(memory: bytearray) -> torch.Tensor:
    return torch.frombuffer(memory, dtype=torch.uint8)


class Ranks:
    """The constructor and both exchanges are collectives."""

    def __init__(self) -> None:
        self.rank, self.size = place_in_job()
        self._group: Any = None
        self._star: _star.Star | None = None
        if xla.has_spawned():
            raise CheckpointError(
                "torch_xla has started this process, so the launcher cannot keep its state; give "
                "each chip a rank, with dtrain launch --nproc-per-node auto"
            )
        if self.size == 1:
            return
        if _has_group():
            self._group = dist.new_group(backend="gloo", timeout=_patience())
        elif "torch_xla" in sys.modules or "horovod" in sys.modules:
            self._group = _group_from_store(self.rank, self.size)
        else:
            raise CheckpointError(
                f"this is one of {self.size} ranks, and they must save together; call "
                "torch.distributed.init_process_group before the Checkpointer restores"
            )
        self._make_room(0)
        self._star = _star.connect(
            self.rank, self.size, self.all_gather, _patience().total_seconds()
        )

    def _make_room(self, length: int) -> None:
        self._room = max(_SMALLEST_ROOM, 2 * length)
        self._own, self._all = bytearray(self._room), bytearray(self._room * self.size)
        self._tensors = [list(_tensor_over(self._all).chunk(self.size))], [_tensor_over(self._own)]

    def all_gather(self, message: bytes) -> list[bytes]:
        """It takes one round, unless a message is much longer than the last ones were."""
        if self.size == 1:
            return [message]
        if self._star:
            return self._star.all_gather(message)
        framed = len(message).to_bytes(_SIZE_BYTES, "little") + message
        while True:
            self._own[: len(framed)] = framed[: self._room]
            self._group.allgather(*self._tensors).wait()
            starts = range(_SIZE_BYTES, len(self._all), self._room)
            sizes = [int.from_bytes(self._all[at - _SIZE_BYTES : at], "little") for at in starts]
            longest = _SIZE_BYTES + max(sizes)
            if longest <= self._room:
                return [bytes(self._all[at : at + size]) for at, size in zip(starts, sizes)]
            self._make_room(longest)

    def broadcast(self, message: bytes) -> bytes:
        """Returns rank 0's."""
        is_short = len(message) < _SMALLEST_ROOM // 2
        head = b"=" + message if is_short else b"%d" % len(message)
        head = self.all_gather(head)[0]
        if head.startswith(b"="):
            return head[1:]
        memory = bytearray(message if self.rank == 0 else int(head))
        if self.size > 1:
            self._group.broadcast([_tensor_over(memory)]).wait()
        return bytes(memory)

    def close_sockets(self) -> None:
        if self._star:
            self._star.close()

    def close(self) -> None:
        self.close_sockets()
        group, self._group = self._group, None
        # The program may already have destroyed every group.
        if isinstance(group, dist.ProcessGroup):
            with contextlib.suppress(ValueError, AssertionError, RuntimeError):
                dist.destroy_process_group(group)
