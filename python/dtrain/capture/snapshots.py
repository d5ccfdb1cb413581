"""Takes a snapshot: each rank copies its share, and all agree that the copies are good."""

from __future__ import annotations

import array
import concurrent.futures
import json
import time
import zlib
from typing import Any, NamedTuple

from dtrain import _metrics, _native
from dtrain._errors import NonFiniteError, warn
from dtrain._ranks import Ranks
from dtrain._state import TrackedState
from dtrain.capture import cuda
from dtrain.capture.pieces import Capture


class _Answer(NamedTuple):
    is_copied: bool
    non_finite: str | None
    alike: int  # A checksum of the names and shapes that this rank takes to be on every rank.
    lines: list[_metrics.Line]


class Snapshots:
    def __init__(self, session: _native.Object, ranks: Ranks, state: TrackedState) -> None:
        self._session, self._ranks, self._state = session, ranks, state
        self.saved_step = 0  # The last that is on the disk, or on its way there.
        self._divides = True
        self._pieces: list[tuple[Any, ...]] = []
        self._alike = 0
        self._copier: cuda.Copier | None = None
        self._thread = concurrent.futures.ThreadPoolExecutor(1, "dtrain-snapshot")
        self._unfinished: concurrent.futures.Future[bool] | None = None

    def try_out(self) -> None:
        """Refuses what cannot be stored now, and not at the end of the run. A collective."""
        self._state.capture(self._ranks.rank, self._divides)

    def take(self, step: int, is_for_disk: bool) -> None:
        """A collective. A copy from a GPU goes on in the background, until `finish`."""
        self.finish()
        began = time.perf_counter()
        is_first = not self._pieces
        capture = self._state.capture(self._ranks.rank, self._divides)
        if capture.pieces != self._pieces:
            self._plan(capture.pieces)
        setting_up = time.perf_counter()
        slot = self._session.call("begin", step=step, is_for_disk=is_for_disk)
        on_gpu = [at for at, tensor in enumerate(capture.tensors) if cuda.is_on_gpu(tensor)]
        if on_gpu and slot:
            self._copier = self._copier or cuda.Copier(
                [one.owner for one in self._state.optimizers]
            )
            self._copier.register(*slot)
        setting_up = time.perf_counter() - setting_up

        non_finite = self._copy(capture, on_gpu, slot) if slot else None
        ending = step, is_for_disk, bool(slot), non_finite, _metrics.current.take_all()
        # The first one shows whether the ranks hold alike what they should, so it is waited for.
        if on_gpu and slot and not is_first:
            self._unfinished = self._thread.submit(self._conclude, *ending)
        elif not self._conclude(*ending):
            return self.take(step, is_for_disk)
        elif self._copier:
            self._copier.finish()
        seconds = time.perf_counter() - began
        self._session.call(
            "note_snapshot", seconds=seconds, setting_up=setting_up, is_for_disk=is_for_disk
        )

    def _plan(self, pieces: list[tuple[Any, ...]]) -> None:
        if self._copier:
            self._copier.unregister()
        self._session.call("plan", pieces=pieces)
        self._pieces = pieces
        self._alike = zlib.crc32(repr([piece[:4] for piece in pieces if piece[5]]).encode())

    def _copy(self, capture: Capture, on_gpu: list[int], slot: list[int]) -> str | None:
        """Returns the name of a tensor on the CPU that is not finite."""
        addresses = array.array("Q", [tensor.data_ptr() for tensor in capture.tensors])
        if self._copier and on_gpu:
            shares = self._session.call("shares")
            sources = [
                cuda.Source(
                    capture.pieces[at][0], capture.tensors[at], capture.rules[at], *shares[at]
                )
                for at in on_gpu
                if shares[at]
            ]
            self._copier.start(sources, *slot)
            for at in on_gpu:
                addresses[at] = 0
        non_finite: str | None = self._session.call("copy", addresses=addresses.buffer_info()[0])
        return non_finite

    def _conclude(
        self,
        step: int,
        is_for_disk: bool,
        is_copied: bool,
        non_finite: str | None,
        lines: list[_metrics.Line],
    ) -> bool:
        """Returns false if the snapshot must be taken again."""
        if self._copier and is_copied:
            on_gpu, is_copied = self._copier.wait()
            non_finite = non_finite or on_gpu
        own = _Answer(is_copied, non_finite, self._alike, _metrics.read(lines))
        answers = [
            _Answer(*json.loads(one)) for one in self._ranks.all_gather(json.dumps(own).encode())
        ]
        # A step's lines must be in the file before a restart can go on from that step.
        if self._ranks.rank == 0:
            _metrics.current.write([answer.lines for answer in answers])
        for rank, answer in enumerate(answers):
            if answer.non_finite:
                raise NonFiniteError(
                    f"'{answer.non_finite}' is not finite after step {step} on rank {rank}; lower "
                    "the learning rate or look for a bad sample. That state was not saved"
                )
        if self._divides and len({answer.alike for answer in answers}) > 1:
            self._divides = False
            if self._ranks.rank == 0:
                warn(
                    "the ranks' optimizers hold different state, so each rank saves all of its own"
                )
            return False
        if all(answer.is_copied for answer in answers):
            self._session.call("submit")
            self.saved_step = step if is_for_disk else self.saved_step
        return True

    def finish(self) -> None:
        """Waits for a copy from a GPU. This must come before any other use of the ranks."""
        unfinished, self._unfinished = self._unfinished, None
        if unfinished:
            unfinished.result()
        if self._copier and (seconds := self._copier.finish()):
            self._session.call("note_delay", seconds=seconds)

    def close(self) -> None:
        self._thread.shutdown()
        if self._copier:
            self._copier.close()
