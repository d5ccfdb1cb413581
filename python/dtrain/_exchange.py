"""Answers what the library's session asks about the program's objects and metrics.

runtime/session/state.h says when each method is called.
"""

from __future__ import annotations

import array
import json
import time
from collections.abc import Callable
from typing import Any

from dtrain import _metrics, _native
from dtrain._errors import CheckpointError, DamagedCheckpointError
from dtrain._state import TrackedState
from dtrain.capture import cuda
from dtrain.capture.pieces import Capture
from dtrain.capture.saved import Saved


class Exchange:
    def __init__(
        self,
        state: TrackedState,
        place: tuple[int, int],
        identify: Callable[[], object],
        broadcast: Callable[[str], str],
    ) -> None:
        self._state, (self._rank, self._size) = state, place
        self.identify, self.broadcast = identify, broadcast
        # The library reads these tensors' memory until its caller sets this to None.
        self.capture: Capture | None = None
        self._pieces: list[tuple[Any, ...]] = []
        self._addresses = array.array("Q")
        self._copier: cuda.Copier | None = None

    def fits(self, reader: int) -> bool:
        try:
            self._state.check(Saved(_native.Object(reader)), 0)
        except CheckpointError as error:
            return isinstance(error, DamagedCheckpointError)
        return True

    def load(self, reader: int) -> None:
        self._state.read(Saved(_native.Object(reader)), self._rank, self._size)

    def list_tensors(self, divides: bool) -> tuple[int, int, object]:
        capture = self.capture = self._state.capture((self._rank, self._size), divides)
        _metrics.current.mark()
        # A null address stands for a GPU, and an empty tensor may have one too.
        self._addresses = array.array(
            "Q", [0 if cuda.is_on_gpu(one) else one.data_ptr() or 1 for one in capture.tensors]
        )
        is_new, self._pieces = capture.pieces != self._pieces, capture.pieces
        return *self._addresses.buffer_info(), capture.pieces if is_new else None

    def begin_device_copy(self, parts: list[list[int]], address: int, size: int) -> float:
        capture = self.capture
        assert capture is not None
        began = time.perf_counter()
        self._copier = self._copier or cuda.Copier([one.owner for one in self._state.optimizers])
        self._copier.register(address, size)
        setting_up = time.perf_counter() - began
        sources = [
            cuda.Source(capture.pieces[at][0], capture.tensors[at], capture.rules[at], *share)
            for at, *share in parts
            if not self._addresses[at] and share[1]
        ]
        replicas = [
            cuda.Replica(piece[0], tensor, rules, piece[-1])
            for piece, tensor, rules, at in zip(
                capture.pieces, capture.tensors, capture.rules, self._addresses
            )
            if piece[-1] and not at
        ]
        self._copier.start(sources, replicas, address, size)
        return setting_up

    def await_device_copy(self) -> tuple[str | None, bool, int]:
        return self._copier.wait() if self._copier else (None, False, 0)

    def end_device_copy(self) -> float:
        return self._copier.finish() if self._copier else 0.0

    def forget_slots(self) -> None:
        if self._copier:
            self._copier.unregister()

    def close(self) -> None:
        copier, self._copier = self._copier, None
        if copier:
            copier.close()

    @staticmethod
    def take_lines(everything: bool) -> str:
        log = _metrics.current
        lines = log.take_all() if everything else log.take_marked()
        return json.dumps(_metrics.read(lines)) if lines else ""

    @staticmethod
    def write_lines(by_rank: list[str]) -> None:
        _metrics.current.write([json.loads(lines) for lines in by_rank])
