"""Copies a snapshot out of GPU memory while the next step runs.

The slot is registered with CUDA, so the copy needs no thread. Parameters and optimizer state go on
a side stream, and only the next optimizer update waits for them. All else may change in the next
forward pass, so it goes on the step's own stream.
"""

from __future__ import annotations

import collections
import contextlib
import ctypes
import math
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from dtrain import _native, _private
from dtrain._errors import warn
from dtrain.capture.fingerprint import fingerprint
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


def _memory_at(address: int, size: int) -> torch.Tensor:
    return torch.frombuffer((ctypes.c_char * size).from_address(address), dtype=torch.uint8)


def _fingerprints(sources: Sequence[Source]) -> torch.Tensor:
    """On the CPU, once the current stream has got that far."""
    found = [fingerprint(one.values()) for one in sources]
    return torch.stack(found).to("cpu", non_blocking=True) if found else torch.empty(0)


def _numbers(fingerprints: torch.Tensor) -> list[int]:
    return [one % 2**64 for one in fingerprints.tolist()]


class _Peaks:
    """Looks for a tensor that is not finite, without waiting for the device."""

    def __init__(self, sources: Sequence[Source]) -> None:
        self._checked = [
            one
            for one in sources
            if one.rules.must_be_finite and one.size and one.tensor.is_floating_point()
        ]
        self._peaks = torch.empty(0)
        if self._checked:
            norms = _private.foreach_norm(torch)([one.values() for one in self._checked], math.inf)
            self._peaks = torch.stack(norms).to("cpu", non_blocking=True)

    def not_finite(self) -> list[str]:
        are_finite = self._peaks.isfinite().tolist()
        return [one.name for one, is_finite in zip(self._checked, are_finite) if not is_finite]


def _by_device(sources: Sequence[Source]) -> dict[torch.device, list[Source]]:
    found: dict[torch.device, list[Source]] = collections.defaultdict(list)
    for one in sources:
        found[one.tensor.device].append(one)
    return found


def inspect(sources: list[Source], checks: bool) -> tuple[list[int], str | None, float]:
    """Returns the fields of a `State::Inspection`."""
    found: dict[int, int] = {}
    not_finite, waiting = [], 0.0
    for device, own in _by_device(sources).items():
        began, stream = time.perf_counter(), cuda.current_stream(device)
        stream.synchronize()
        waiting += time.perf_counter() - began
        fingerprints, peaks = _fingerprints(own), _Peaks(own if checks else [])
        stream.synchronize()
        found.update(zip(map(id, own), _numbers(fingerprints)))
        not_finite += peaks.not_finite()
    return [found[id(one)] for one in sources], next(iter(not_finite), None), waiting


def read(whole: Source, first_byte: int, address: int, size: int) -> None:
    _memory_at(address, size).copy_(whole.values().view(torch.uint8)[first_byte:][:size])


class _DeviceCopy:
    def __init__(
        self, sources: list[Source], replicas: list[Source], slot: torch.Tensor, side: Any
    ) -> None:
        """`replicas` are whole tensors that other ranks should hold alike."""
        self._slot, self._device = slot, [*sources, *replicas][0].tensor.device
        self._began, self._forked, self._needed = (cuda.Event(enable_timing=True) for _ in range(3))
        # Without `blocking`, the thread that waits for the copy would spin on a core.
        self._done = cuda.Event(enable_timing=True, blocking=True)
        self._is_needed = False
        self._peaks: list[_Peaks] = []
        self._resting = [one for one in sources if one.rules.rests]
        self._replicas = replicas

        main = cuda.current_stream(self._device)
        self._began.record(main)
        # No counter shows a change through `.data` or a DTensor, but what arrives must match these.
        self._expected = _fingerprints(self._resting)
        self._of_replicas = _fingerprints(replicas)
        self._enqueue([one for one in sources if not one.rules.rests])
        self._forked.record(main)
        side.wait_event(self._forked)
        with cuda.stream(side):
            self._enqueue(self._resting)
        self._done.record(side)

    def _enqueue(self, sources: list[Source]) -> None:
        for one in sources:
            place = self._slot[one.position : one.position + one.size]
            place.copy_(one.values().view(torch.uint8), non_blocking=True)
        self._peaks.append(_Peaks(sources))

    def hold_update(self) -> None:
        if not self._is_needed:
            self._is_needed = True
            main = cuda.current_stream(self._device)
            self._needed.record(main)
            main.wait_event(self._done)

    def wait(self) -> tuple[list[str], bool]:
        """Returns the tensors that are not finite, and whether one has changed during its copy."""
        # A new thread is on device 0, where it must not open a context.
        with cuda.device(self._device):
            self._done.synchronize()
        slot, of_bytes = self._slot.data_ptr(), _native.library.dtrain_fingerprint
        arrived = [of_bytes(slot + one.position, one.size) for one in self._resting]
        if arrived != self._expected.tolist():
            return [], True
        return [name for peaks in self._peaks for name in peaks.not_finite()], False

    def fingerprints(self) -> dict[int, int]:
        """Follows `wait`. By the id of each replica."""
        return dict(zip(map(id, self._replicas), _numbers(self._of_replicas)))

    def seconds_held_up(self) -> float:
        milliseconds = self._began.elapsed_time(self._forked)
        if self._is_needed and self._needed.query():
            milliseconds += max(self._needed.elapsed_time(self._done), 0)
        return float(milliseconds / 1000)


class Copier:
    def __init__(self, optimizers: Sequence[Any]) -> None:
        self._slots: dict[int, tuple[torch.Tensor, bool]] = {}
        self._streams: dict[torch.device, Any] = {}
        self._copies: list[_DeviceCopy] = []
        self._replicas: list[Source] = []
        self._overlaps = True
        hook = torch.compiler.disable(self._before_update)
        self._hooks = [optimizer.register_step_pre_hook(hook) for optimizer in optimizers]

    def _before_update(self, _: object, given: tuple[Any, ...], named: dict[str, Any]) -> Any:
        """Lightning passes its forward and backward pass as a closure, which need not wait."""
        closure = named.get("closure", given[1] if len(given) > 1 else None)
        if not self._copies or not callable(closure):
            self._hold_update()
            return None

        def closure_then_hold() -> Any:
            try:
                return closure()
            finally:
                self._hold_update()

        if "closure" in named:
            return given, {**named, "closure": closure_then_hold}
        return (given[0], closure_then_hold, *given[2:]), named

    def _hold_update(self) -> None:
        for copy in self._copies:
            copy.hold_update()

    def _register(self, address: int, size: int) -> torch.Tensor:
        """Returns the slot as a tensor. It is pinned the first time."""
        if address not in self._slots:
            error = int(cuda.cudart().cudaHostRegister(address, size, _PORTABLE))
            if error:
                warn(f"CUDA cannot pin memory for snapshots (error {error}), so they stall a step")
                _clear_last_error()
            self._slots[address] = _memory_at(address, size), not error
        return self._slots[address][0]

    def start(self, sources: list[Source], replicas: list[Source], address: int, size: int) -> None:
        if not self._overlaps:
            sources = [one._replace(rules=one.rules._replace(rests=False)) for one in sources]
        copied, compared = _by_device(sources), _by_device(replicas)
        devices = copied.keys() | compared.keys()
        for device in devices - self._streams.keys():
            self._streams[device] = cuda.Stream(device)
        slot, self._replicas = self._register(address, size), replicas
        self._copies = [
            _DeviceCopy(copied[one], compared[one], slot, self._streams[one]) for one in devices
        ]

    def wait(self) -> tuple[str | None, bool, list[int]]:
        """For any thread. Returns the fields of a `State::DeviceCopy`."""
        results = [copy.wait() for copy in self._copies]
        if is_torn := any(torn for _, torn in results):
            self._overlaps = False
            warn(
                "a parameter changed outside its optimizer's step, so one snapshot is dropped, and "
                "later ones do not overlap the training"
            )
        found = {key: one for copy in self._copies for key, one in copy.fingerprints().items()}
        not_finite = next((name for names, _ in results for name in names), None)
        return not_finite, not is_torn, [found[id(one)] for one in self._replicas]

    def finish(self) -> float:
        """Follows `wait`. Returns the seconds for which the copy held up a GPU."""
        copies, self._copies, self._replicas = self._copies, [], []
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
