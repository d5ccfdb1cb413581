"""Copies a snapshot out of GPU memory while the next step runs.

The slot is registered with CUDA, so the copy needs no thread. Parameters and optimizer state go on
a side stream, and only the next optimizer update waits for them. All else may change in the next
forward pass, so it goes on the step's own stream.
"""

from __future__ import annotations

import contextlib
import ctypes
import math
import zlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from dtrain import _private
from dtrain._errors import warn
from dtrain.capture.fingerprint import fingerprint, scramble
from dtrain.capture.pieces import Rules

cuda: Any = torch.cuda
_PORTABLE = 1  # The registration holds for every device.


def is_on_gpu(tensor: torch.Tensor) -> bool:
    return bool(tensor.is_cuda)


class Source(NamedTuple):
    name: str
    tensor: torch.Tensor
    rules: Rules
    first_byte: int  # Of this rank's share, within the tensor.
    size: int
    position: int  # Within the slot.

    def values(self) -> torch.Tensor:
        width = self.tensor.element_size()
        first = self.tensor.storage_offset() + self.first_byte // width
        return self.tensor.detach().as_strided([self.size // width], [1], first)


class Replica(NamedTuple):
    """A whole tensor that other ranks should hold alike. See `Share::Copied` for its weight."""

    name: str
    tensor: torch.Tensor
    rules: Rules
    weight: int


class _DeviceCopy:
    def __init__(self, items: list[Any], slot: torch.Tensor, side: Any) -> None:
        """Each item is a Source or a Replica."""
        self._items = items
        self._device = items[0].tensor.device
        self._fingerprints: list[tuple[list[Replica], torch.Tensor]] = []
        self._began, self._forked, self._needed = (cuda.Event(enable_timing=True) for _ in range(3))
        # Without `blocking`, the thread that waits for the copy would spin on a core.
        self._done = cuda.Event(enable_timing=True, blocking=True)
        self._versions: list[int] | None = None
        self._checks: list[tuple[list[Source], torch.Tensor]] = []
        self._resting = [one for one in items if one.rules.rests]
        self._first_versions = self._read_versions()

        main = cuda.current_stream(self._device)
        self._began.record(main)
        self._enqueue([one for one in items if not one.rules.rests], slot)
        self._forked.record(main)
        side.wait_event(self._forked)
        with cuda.stream(side):
            self._enqueue(self._resting, slot)
        self._done.record(side)

    def _enqueue(self, items: list[Any], slot: torch.Tensor) -> None:
        sources = [one for one in items if isinstance(one, Source)]
        if replicas := [one for one in items if isinstance(one, Replica)]:
            found = torch.stack([fingerprint(one.tensor) for one in replicas])
            self._fingerprints.append((replicas, found.to("cpu", non_blocking=True)))
        parts = [one.values() for one in sources]
        for one, values in zip(sources, parts):
            place = slot[one.position : one.position + one.size]
            place.copy_(values.view(torch.uint8), non_blocking=True)
        checked = [
            (one, values)
            for one, values in zip(sources, parts)
            if one.rules.must_be_finite and values.is_floating_point()
        ]
        if checked:
            peaks = torch.stack(
                _private.foreach_norm(torch)([values for _, values in checked], math.inf)
            )
            self._checks.append(([one for one, _ in checked], peaks.to("cpu", non_blocking=True)))

    def _read_versions(self) -> list[int]:
        return [_private.version_counter(one.tensor) for one in self._resting]

    def hold_update(self) -> None:
        if self._versions is None:
            self._versions = self._read_versions()
            main = cuda.current_stream(self._device)
            self._needed.record(main)
            main.wait_event(self._done)

    def wait(self) -> tuple[str | None, bool]:
        # A new thread is on device 0, where it must not open a context.
        with cuda.device(self._device):
            self._done.synchronize()
        # The order matters: an update that begins between these two lines is not a tear.
        now = self._read_versions()
        is_torn = (self._versions or now) != self._first_versions
        for sources, peaks in self._checks:
            for one, is_finite in zip(sources, peaks.isfinite().tolist()):
                if not is_finite:
                    return one.name, is_torn
        return None, is_torn

    def balance(self) -> int:
        """Follows `wait`."""
        return sum(
            one.weight * scramble(number + zlib.crc32(ascii(one.name).encode()))
            for replicas, found in self._fingerprints
            for one, number in zip(replicas, found.tolist())
        )

    def seconds_held_up(self) -> float:
        milliseconds = self._began.elapsed_time(self._forked)
        if self._versions is not None and self._needed.query():
            milliseconds += max(self._needed.elapsed_time(self._done), 0)
        return float(milliseconds / 1000)


class Copier:
    def __init__(self, optimizers: Sequence[Any]) -> None:
        self._slots: dict[int, tuple[torch.Tensor, bool]] = {}
        self._streams: dict[torch.device, Any] = {}
        self._copies: list[_DeviceCopy] = []
        self._overlaps = True
        hook = torch.compiler.disable(self._before_update)
        self._hooks = [optimizer.register_step_pre_hook(hook) for optimizer in optimizers]

    def _before_update(self, *_: object) -> None:
        for copy in self._copies:
            copy.hold_update()

    def register(self, address: int, size: int) -> torch.Tensor:
        """Returns the slot as a tensor. It is pinned the first time."""
        if address not in self._slots:
            error = int(cuda.cudart().cudaHostRegister(address, size, _PORTABLE))
            if error:
                warn(f"CUDA cannot pin memory for snapshots (error {error}), so they stall a step")
                _clear_last_error()
            memory = (ctypes.c_char * size).from_address(address)
            self._slots[address] = torch.frombuffer(memory, dtype=torch.uint8), not error
        return self._slots[address][0]

    def start(
        self, sources: list[Source], replicas: list[Replica], address: int, size: int
    ) -> None:
        by_device: dict[torch.device, list[Any]] = {}
        items: list[Any] = [*sources, *replicas]
        for one in items:
            rules = one.rules._replace(rests=one.rules.rests and self._overlaps)
            by_device.setdefault(one.tensor.device, []).append(one._replace(rules=rules))
        for device in by_device.keys() - self._streams.keys():
            self._streams[device] = cuda.Stream(device)
        slot = self.register(address, size)
        self._copies = [
            _DeviceCopy(own, slot, self._streams[device]) for device, own in by_device.items()
        ]

    def wait(self) -> tuple[str | None, bool, int]:
        """For any thread. Returns the fields of a `State::DeviceCopy`."""
        results = [copy.wait() for copy in self._copies]
        if is_torn := any(torn for _, torn in results):
            self._overlaps = False
            warn(
                "a parameter changed outside its optimizer's step, so one snapshot is dropped, and "
                "later ones do not overlap the training"
            )
        balance = sum(copy.balance() for copy in self._copies) % 2**64
        return next((name for name, _ in results if name), None), not is_torn, balance

    def finish(self) -> float:
        """Follows `wait`. Returns the seconds for which the copy held up a GPU."""
        copies, self._copies = self._copies, []
        return max((copy.seconds_held_up() for copy in copies), default=0.0)

    def unregister(self) -> None:
        """This must come before a slot is mapped anew."""
        for address, (_, is_registered) in self._slots.items():
            if is_registered:
                cuda.cudart().cudaHostUnregister(address)
        self._slots.clear()

    def close(self) -> None:
        self.unregister()
        for hook in self._hooks:
            hook.remove()


def _clear_last_error() -> None:
    """CUDA would report it again at the program's next kernel, so one of ours takes it."""
    with contextlib.suppress(RuntimeError):
        torch.ones(1, device="cuda")
