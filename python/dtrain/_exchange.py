"""Answers what the library's session asks about the program's objects and metrics.

runtime/session/state.h says when each method is called.
"""

from __future__ import annotations

import array
import json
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

    def _source(self, at: int, first_byte: int = 0, size: int = -1, place: int = 0) -> cuda.Source:
        assert self.capture is not None
        tensor, name = self.capture.tensors[at], self.capture.pieces[at][0]
        size = tensor.nbytes if size < 0 else size
        return cuda.Source(name, tensor, self.capture.rules[at], first_byte, size, place)

    def inspect_on_device(self, tensors: list[int], checks: bool) -> tuple[object, object, float]:
        return cuda.inspect([self._source(at) for at in tensors], checks)

    def read_from_device(self, tensor: int, first_byte: int, address: int, size: int) -> None:
        cuda.read(self._source(tensor), first_byte, address, size)

    def begin_device_copy(
        self, parts: list[list[int]], replicas: list[int], address: int, size: int
    ) -> None:
        self._copier = self._copier or cuda.Copier([one.owner for one in self._state.optimizers])
        sources = [self._source(*part) for part in parts if not self._addresses[part[0]]]
        self._copier.start(sources, [self._source(at) for at in replicas], address, size)

    def await_device_copy(self) -> tuple[str | None, bool, list[int]]:
        return self._copier.wait() if self._copier else (None, False, [])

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
